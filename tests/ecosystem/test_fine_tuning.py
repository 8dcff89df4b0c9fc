"""Files for fine-tuning beside transformers' ids and TRL's batches, with the real models' templates that TRL ships."""

import ast
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from tests.support import ROOT, Server
from tests.support.chats import PLAIN, SPECIAL, assistant, byte_level, save_tokenizer, spelt, user
from tests.support.files import batch, load, samples, write

transformers, trl, datasets = map(pytest.importorskip, ("transformers", "trl", "datasets"))

# transformers says this of a default of TRL's.
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
CHAT = [{"role": "system", "content": "Be brief."}, user("Hi"), assistant("Oné"), user("Well?"), assistant("Two yes")]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "<A> numbér."}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WITH_CALL = [user("Hi"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "Seven"}, assistant("Two")]
# The token that ends a turn, and what the template makes the last answer begin with.
FAMILIES = {
    "smollm2": ("<|im_end|>", ""),
    "qwen2_5": ("<|im_end|>", ""),
    "qwen3": ("<|im_end|>", "<think>\n\n</think>\n\n"),
    "llama3": ("<|eot_id|>", ""),
    "llama3_1": ("<|eot_id|>", ""),
    "gemma3": ("<end_of_turn>", ""),
    "phi3": ("<|end|>", ""),
    "deepseek_r1_distill": ("<\uff5cend\u2581of\u2581sentence\uff5c>", ""),
}


def tokenizers_with(folder, name):
    """The folder of a tokenizer with this template, and transformers' reading of it."""
    template = (TEMPLATES / f"{name}.jinja").read_text()
    special = sorted(set(re.findall("<[|\uff5c][\\w\u2581]+[|\uff5c]>|<\\w+_of_turn>|<\\|turn>|<turn\\|>", template)))
    path = save_tokenizer(folder, template, SPECIAL + special)
    return path, transformers.AutoTokenizer.from_pretrained(path)


def learnt(sample, theirs):
    return re.findall("«(.*?)»", spelt(sample["input_ids"], sample["labels"] != -100, theirs.backend_tokenizer), re.S)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_ids_are_those_of_transformers_and_the_answers_are_learnt(tmp_path, name):
    path, theirs = tokenizers_with(tmp_path, name)
    [sample] = samples(load(tmp_path, "a.jsonl", [{"m": CHAT}], messages="m", tokenizer=path))
    assert sample["input_ids"].tolist() == theirs.apply_chat_template(CHAT)["input_ids"]
    end, thought = FAMILIES[name]
    assert learnt(sample, theirs) == [f"Oné{end}", f"{thought}Two yes{end}"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_tools_and_their_calls(tmp_path, name):
    path, theirs = tokenizers_with(tmp_path, name)
    as_openai = json.loads(json.dumps(WITH_CALL).replace('{"a": 1}', json.dumps('{"a": 1}')))
    rows = [{"m": WITH_CALL, "tools": TOOLS}, {"m": as_openai, "tools": json.dumps(TOOLS)}]
    found = samples(load(tmp_path, "a.jsonl", rows, messages="m", tokenizer=path))
    expected = theirs.apply_chat_template(WITH_CALL, tools=TOOLS)["input_ids"]
    assert [sample["input_ids"].tolist() for sample in found] == [expected] * 2
    call, answer = learnt(found[0], theirs)
    assert re.match(r'(<tool_call>\n)?\{"name": "add", "\w+": \{"a": 1\}\}', call)
    assert "Seven" not in call + answer


@pytest.mark.parametrize("name", ["qwen2_5_training", "llama3_training", "gemma4_training", "phi3_5_training"])
def test_marks_give_the_mask_of_transformers(tmp_path, name):
    path, theirs = tokenizers_with(tmp_path, name)
    [sample] = samples(load(tmp_path, "a.jsonl", [{"m": CHAT}], messages="m", tokenizer=path))
    expected = theirs.apply_chat_template(CHAT, return_assistant_tokens_mask=True)
    assert (sample["labels"] != -100).tolist() == list(map(bool, expected["assistant_masks"]))


@pytest.mark.parametrize("legacy", [False, True])
def test_an_older_file_of_llamas_kind_is_read_as_transformers_reads_it(tmp_path, legacy):
    tokens = ["<unk>", "\u2581", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    tokenizer.add_special_tokens(SPECIAL)
    path = save_tokenizer(tmp_path, PLAIN, tokenizer_class="LlamaTokenizer", legacy=legacy)
    write(tmp_path, "model/tokenizer.json", tokenizer.to_str())
    [sample] = samples(load(tmp_path, "a.jsonl", [{"m": CHAT}], messages="m", tokenizer=path))
    theirs = transformers.AutoTokenizer.from_pretrained(path)
    assert sample["input_ids"].tolist() == theirs.apply_chat_template(CHAT)["input_ids"]


def test_a_file_of_smollms_kind_is_read_as_transformers_reads_it(tmp_path):
    tokenizer, turns = byte_level(), [user("Hi"), assistant("Steps:\n\n1. Go.")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    path = save_tokenizer(tmp_path, PLAIN, tokenizer_class="GPT2Tokenizer")
    write(tmp_path, "model/tokenizer.json", tokenizer.to_str())
    [sample] = samples(load(tmp_path, "a.jsonl", [{"m": turns}], messages="m", tokenizer=path))
    theirs = transformers.AutoTokenizer.from_pretrained(path)
    assert sample["input_ids"].tolist() == theirs.apply_chat_template(turns)["input_ids"]


def test_word_lists_get_the_ids_of_transformers(tmp_path):
    path = str(write(tmp_path, "tokenizer.json", byte_level().to_str()))
    theirs = transformers.GPT2Tokenizer.from_pretrained(tmp_path, add_prefix_space=True)
    words = ["yes", "Hi", "</s>", "é"]
    found = batch(load(tmp_path, "a.jsonl", [{"words": words, "tags": [0, 1, 0, 1]}], tokenizer=path))
    assert found["input_ids"] == [theirs(words, is_split_into_words=True)["input_ids"]]


def tiny_model(theirs):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(theirs), **sizes))


def stock(kind, folder, rows, theirs):
    """One of TRL's trainers, and its batch of all the rows."""
    settings = {"use_cpu": True, "bf16": False, "report_to": [], "max_length": 64}
    arguments = {"args": getattr(trl, f"{kind}Config")(folder / "run", **settings), "processing_class": theirs}
    arguments |= {"ref_model": tiny_model(theirs).requires_grad_(False)} if kind == "DPO" else {}
    trainer = getattr(trl, f"{kind}Trainer")(
        tiny_model(theirs), train_dataset=datasets.Dataset.from_list(rows), **arguments
    )
    return trainer, {key: value.tolist() for key, value in trainer.data_collator(list(trainer.train_dataset)).items()}


PREFERENCES = {
    "texts": [
        {"prompt": "Well? ", "chosen": "yes", "rejected": "no" * 50},
        {"prompt": "H", "chosen": "i", "rejected": "o"},
        {"prompt": "x" * 70, "chosen": "yes", "rejected": "no"},
    ],
    "whole texts": [{"chosen": "Is it so? yes", "rejected": "Is it so? no"}],
    "turns": [
        {"prompt": CHAT[:2], "chosen": CHAT[2:3], "rejected": CHAT[4:]},
        {"prompt": CHAT[:1] + CHAT[3:4], "chosen": CHAT[4:], "rejected": CHAT[2:3]},
    ],
    "whole conversations": [{"chosen": CHAT[:3], "rejected": [*CHAT[:2], CHAT[4]]}],
}


@pytest.mark.parametrize("kind", PREFERENCES)
def test_preferences_are_the_batches_of_trls_collator(tmp_path, kind):
    path, theirs = tokenizers_with(tmp_path, "qwen2_5")
    trainer, expected = stock("DPO", tmp_path, PREFERENCES[kind], theirs)
    options = {"chosen": "chosen", "rejected": "rejected", "tokenizer": path, "max_length": 64}
    pipeline = load(tmp_path, "a.jsonl", PREFERENCES[kind], **options)
    assert batch(pipeline) == expected
    loss = trainer.compute_loss(trainer.model, pipeline.collate_fn(samples(pipeline)))
    assert loss.item() == pytest.approx(torch.log(torch.tensor(2.0)).item(), abs=1e-4)  # The two models are alike.


@pytest.mark.parametrize("options", [{"prompt": "prompt", "completion": "completion"}, {"causal": True}], ids=str)
def test_texts_are_the_batches_of_trls_collator(tmp_path, options):
    path, theirs = tokenizers_with(tmp_path, "qwen2_5")
    pairs = [("Well? ", "yes"), ("H", "i" * 99), ("x" * 70, "no")]
    rows = [{"text": p + c} if "causal" in options else {"prompt": p, "completion": c} for p, c in pairs]
    expected = stock("SFT", tmp_path, rows, theirs)[1]
    assert batch(load(tmp_path, "a.jsonl", rows, tokenizer=path, max_length=64, **options)) == expected


def test_the_example_learns_its_chats(tmp_path, monkeypatch, capsys):
    path, theirs = tokenizers_with(tmp_path, "smollm2")
    tiny_model(theirs).save_pretrained(path)
    script = ROOT / "docs/examples/fine_tune_chat.py"
    command = re.search(r"batchwire serve (.*) \S+\n", ast.get_docstring(ast.parse(script.read_text())))[1]
    with Server(*shlex.split(command), path, "--workers", 1, cwd=script.parent) as server:
        monkeypatch.setattr(sys, "argv", [script.name, server.url, path, "1e-2"])
        runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss: (\S+)", printed))
    assert last < 0.7 * first
    assert "answer: " in printed
