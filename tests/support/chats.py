"""A small tokenizer and chat templates of the usual shapes, and what a served sample says."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.files import write

SPECIAL = ["<s>", "</s>", "<pad>", "<turn>", "<end>"]
_MERGES = [("Ġ", "y"), ("Ġy", "e"), ("Ġye", "s"), ("Ċ", "Ċ"), ("H", "i")]

_PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
_TURN = "<turn>{{ m.role }}\n{{ m.content }}<end>\n"
PLAIN = "{{ bos_token }}{% for m in messages %}" + _TURN + "{% endfor %}" + _PROMPT
WITH_TOOLS = (
    "{% if tools %}<turn>tools\n{{ tools | tojson }}<end>\n{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<end>\n{% endfor %}" + _PROMPT
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def byte_level(special=SPECIAL):
    """It begins a text with `<s>`, and leaves spaces out of its offsets as GPT-2's does."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in _MERGES)]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, _MERGES))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    begin = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), begin])
    return tokenizer


def save_tokenizer(folder, template=PLAIN, special=SPECIAL, **settings):
    named = {"bos_token": "<s>", "eos_token": {"content": "</s>", "__type": "AddedToken"}, "pad_token": "<pad>"}
    named |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    write(folder, "model/tokenizer_config.json", json.dumps(named | settings))
    return str(write(folder, "model/tokenizer.json", byte_level(special).to_str()).parent)


def spelt(ids, learnt, tokenizer=None):
    """The text of some tokens, with « and » around each run that is learnt."""
    tokenizer, runs = tokenizer or byte_level(), []
    for token, is_learnt in zip(ids, learnt, strict=True):
        if not runs or runs[-1][0] != bool(is_learnt):
            runs.append((bool(is_learnt), []))
        runs[-1][1].append(int(token))
    return "".join(("«{}»" if inside else "{}").format(tokenizer.decode(run, False)) for inside, run in runs)


def shown(samples):
    for sample in samples:
        assert all(label in (-100, token) for token, label in zip(sample["input_ids"], sample["labels"], strict=True))
    return [spelt(sample["input_ids"], [label != -100 for label in sample["labels"]]) for sample in samples]
