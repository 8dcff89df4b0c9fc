"""Conversations, completions and preferences, as people save them, converted and streamed."""

import csv
import io
import json
import re
import shlex

import numpy as np
import pytest

from batchwire.errors import SettingsError
from batchwire_server.config.targets import read_toml
from batchwire_server.sources.registry import load_source
from tests.support.chats import PLAIN, WITH_TOOLS, assistant, save_tokenizer, shown, spelt, user
from tests.support.files import batch, load, samples, texts, write
from tests.support.inline_server import on_server
from tests.support.shards import exactly, parquet, streamed

CHAT = [user("Hi"), assistant("One")]
SHARE_GPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "One"}]
ASKED = "<turn>user\nHi<end>\n<turn>assistant\n"
SHOWN = ASKED + "«One<end>»\n"
BRIEF = "<turn>system\nBe brief.<end>\n"


@pytest.fixture
def serve(tmp_path):
    """The samples of some rows, which are the same converted and streamed."""

    def serve(rows, name="a.jsonl", template=WITH_TOOLS, **options):
        options["tokenizer"] = save_tokenizer(tmp_path, template)
        converted = samples(load(tmp_path, name, rows, **options))
        assert exactly(streamed(load(tmp_path, name, stream=True, **options))) == exactly(converted)
        if "chosen" not in options:
            return shown(converted)
        sides = ("chosen", "rejected")
        return [spelt(row[f"{side}_input_ids"], row[f"{side}_completion_mask"]) for row in converted for side in sides]

    return serve


def as_csv(rows, spell=json.dumps):
    writer = csv.writer(text := io.StringIO())
    writer.writerow(rows[0])
    writer.writerows([cell if isinstance(cell, str) else spell(cell) for cell in row.values()] for row in rows)
    return text.getvalue()


FORMATS = {
    "a.jsonl": list,
    "a.json": lambda rows: json.dumps(rows, indent=2),
    "a.parquet": parquet,
    "a.csv": as_csv,
    "excel.csv": lambda rows: as_csv(rows).encode("utf-16"),
    "pandas.csv": lambda rows: as_csv(rows, repr),
    "numpy.csv": lambda rows: as_csv(rows, lambda cell: str(np.array(cell))),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("turns", [CHAT, SHARE_GPT], ids=["roles", "ShareGPT"])
def test_conversations_with_a_system_column(serve, name, turns):
    rows = [{"conversations": turns, "system": "Be brief."}, {"conversations": turns, "system": ""}]
    assert serve(FORMATS[name](rows), name, messages="conversations") == [BRIEF + SHOWN, SHOWN]


def test_a_system_turn_beside_a_system_column(serve):
    turns = [{"from": "system", "value": "Be brief."}, *SHARE_GPT]
    assert serve([{"c": turns, "system": "Be brief."}], messages="c") == [BRIEF + SHOWN]
    with pytest.raises(SettingsError, match=r"line 1.*has another.*--system ''"):
        serve([{"c": turns, "system": "Be long."}], messages="c")
    assert serve(None, messages="c", system="") == [BRIEF + SHOWN]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_system_column_that_only_later_rows_have(serve, name):
    rows = [{"m": CHAT}] * 1000 + [{"m": CHAT, "system": "Be brief."}]
    assert serve(FORMATS[name](rows), name, messages="m")[-2:] == [SHOWN, BRIEF + SHOWN]


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("with_system", [0, 1])
def test_a_system_column_that_only_some_shards_have(serve, tmp_path, ending, with_system):
    for at in range(2):
        row = {"id": f"row {at}", "m": CHAT} | ({"system": "Be brief."} if at == with_system else {})
        write(tmp_path, f"data/{at}.{ending}", FORMATS[f"a.{ending}"]([row]))
    assert serve(None, "data", messages="m") == [BRIEF * (at == with_system) + SHOWN for at in range(2)]


def called(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [user("Hi"), assistant(None, tool_calls=[call]), {"role": "tool", "content": "3"}, assistant("Three")]


def shown_call(name, arguments):
    tools = f'<turn>tools\n[{{"name": "{name}"}}]<end>\n'
    return f"{tools}{ASKED}«{name}{arguments}<end>»\n<turn>tool\n3<end>\n<turn>assistant\n«Three<end>»\n"


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize("spell", [dict, json.dumps], ids=["objects", "texts"])
def test_tool_calls_are_learnt_and_their_results_are_not(serve, name, spell):
    calls = {"add": {"a": 1}, "say": {"b": "<é>"}}
    rows = [{"m": called(tool, spell(arguments)), "tools": [{"name": tool}]} for tool, arguments in calls.items()]
    expected = [shown_call("add", '{"a": 1}'), shown_call("say", '{"b": "<é>"}')]
    assert serve(FORMATS[name](rows), name, messages="m") == expected


def test_tool_calls_in_sharegpt(serve):
    said = {
        "human": "Hi",
        "function_call": '{"name": "add", "arguments": {"a": 1}}',
        "observation": "3",
        "gpt": "Three",
    }
    row = {"c": [{"from": key, "value": text} for key, text in said.items()], "tools": '[{"name": "add"}]'}
    assert serve([row], messages="c") == [shown_call("add", '{"a": 1}')]


def test_what_a_template_leaves_out_is_named(serve, caplog):
    with pytest.raises(SettingsError, match=r"line 1.*leaves out the call of 'add'"):
        serve([{"m": called("add", {})}], template=PLAIN, messages="m")
    template = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    serve([{"m": CHAT, "tools": [{"name": "add"}], "system": "Be brief."}], template=template, messages="m")
    assert "Rows whose tools the chat template leaves out: 1." in caplog.text
    assert "role 'system' whose text the chat template changes or leaves out: 1." in caplog.text
    assert "Rows whose tools the chat template leaves out: the stream has some." in caplog.text


def test_weights_parts_and_a_rows_own_variables(serve):
    turns = [user([{"type": "text", "text": "Hi"}]), assistant("Bad", weight=0), *CHAT]
    rows = [{"m": turns, "chat_template_kwargs": {"loud": True}}, {"m": CHAT}]
    found = serve(rows, template="{{ '!' if loud }}" + WITH_TOOLS, messages="m")
    assert found == [f"!{ASKED}Bad<end>\n{SHOWN}", SHOWN]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (None, "expected a list of turns.* but found no value"),
        ([], "expected a list of turns"),
        ('[{"role": "user", "content": "Hi"', "is not valid JSON"),
        (["Hi", "One"], "turn 1: expected an object with role and content"),
        ([user("Hi"), {"role": "critic", "content": "No"}], "turn 2: the role 'critic' is unknown"),
        ([user("Hi"), assistant(None)], "turn 2: expected text"),
        ([user([{"type": "image"}]), assistant("One")], "only text can be served"),
        ([user("Hi"), assistant("\ud83d")], "half of a surrogate pair"),
        ([user("Hi")], "no turn of the assistant's"),
    ],
)
def test_a_bad_conversation_names_its_place_and_can_be_skipped(serve, cell, cause):
    with pytest.raises(SettingsError, match=f"a.jsonl, line 2: column 'm': .*{cause}.*--on-error skip"):
        serve([{"m": CHAT}, {"m": cell}], messages="m")
    assert serve(None, messages="m", on_error="skip") == [SHOWN]


def test_texts_are_joined_and_ended(serve, caplog):
    rows = [{"p": "Well? ", "c": "yes"}, {"p": "2+2=", "c": 4}, {"p": "é", "c": "à</s>"}, {"p": "Hm", "c": ""}]
    expected = ["<s>Well?« yes</s>»", "<s>2+2=«4</s>»", "<s>é«à</s>»", "<s>Hm«</s>»"]
    assert serve(rows, prompt="p", completion="c") == expected
    assert "Rows with an empty answer, which teaches the model to say nothing: 1." in caplog.text


def test_instructions_with_an_input(serve, caplog):
    rows = [{"instruction": "Hi", "input": "", "output": "One"}, {"instruction": "Hi", "input": "you", "output": "One"}]
    found = serve(rows, prompt=["instruction", "input"], completion="output", chat=True)
    assert found == [SHOWN, SHOWN.replace("Hi", "Hi\n\nyou")]
    assert not caplog.text
    serve(rows, prompt="instruction", completion="output")
    assert "may be part of the prompt: 'input'" in caplog.text


@pytest.mark.parametrize("completion", [[assistant("Two")], "Two", [*CHAT, user("Hi"), assistant("Two")]])
def test_only_the_completion_of_a_conversation_is_learnt(serve, completion):
    found = serve([{"p": [*CHAT, user("Hi")], "c": completion}], prompt="p", completion="c")
    assert found == [f"{ASKED}One<end>\n{ASKED}«Two<end>»\n"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": [assistant("Two")]},
        {"prompt": SHARE_GPT[:1], "chosen": "One", "rejected": "Two"},
        {"chosen": CHAT, "rejected": [user("Hi"), assistant("Two")]},
        {"prompt": "Hi", "chosen": CHAT, "rejected": [user("Hi"), assistant("Two")]},
    ],
)
def test_preferences_between_conversations(serve, row):
    assert serve([row], chosen="chosen", rejected="rejected") == [f"{ASKED}«One<end>\n»", f"{ASKED}«Two<end>\n»"]


def test_an_answer_that_is_one_turn_in_a_cell(serve):
    rows = [{"prompt": SHARE_GPT[:1], "a": SHARE_GPT[1], "b": assistant("Two")}]
    assert serve(as_csv(rows), "a.csv", chosen="a", rejected="b") == [f"{ASKED}«One<end>\n»", f"{ASKED}«Two<end>\n»"]


def test_a_prompt_that_whole_conversations_lack_is_not_dropped(serve):
    with pytest.raises(SettingsError, match=r"does not hold the prompt in 'prompt'.*--prompt ''"):
        serve([{"prompt": "Other", "a": CHAT, "b": [user("Hi"), assistant("Two")]}], chosen="a", rejected="b")
    assert serve(None, prompt="", chosen="a", rejected="b")[0] == f"{ASKED}«One<end>\n»"


def test_preferences_between_texts(serve):
    expected = ["<s>Is it so?« yes</s>»", "<s>Is it so?« no</s>»"]
    assert serve([{"q": "Is it so? ", "a": "yes", "b": "no"}], prompt="q", chosen="a", rejected="b") == expected
    with pytest.raises(SettingsError, match=r"do not begin with the same prompt. Name its column with --prompt: 'q'"):
        serve(None, chosen="a", rejected="b")
    assert serve([{"a": "Is it so? yes", "b": "Is it so? no"}], chosen="a", rejected="b") == expected


def test_a_batch_of_preferences_has_the_chosen_rows_first(tmp_path):
    rows = [{"p": "a", "c": "b", "r": "cd"}, {"p": "ef", "c": "g", "r": "h"}]
    assert batch(load(tmp_path, "a.jsonl", rows, prompt="p", chosen="c", rejected="r")) == {
        "input_ids": [list(b"ab\0"), list(b"efg"), list(b"acd"), list(b"efh")],
        "attention_mask": [[1, 1, 0], [1, 1, 1], [1, 1, 1], [1, 1, 1]],
        "completion_mask": [[0, 1, 0], [0, 0, 1], [0, 1, 1], [0, 0, 1]],
    }


def test_causal_labels_end_only_the_texts_that_are_whole(serve, tmp_path):
    rows = [{"text": "ab", "label": 1}, {"text": "abcdef", "label": 0}]
    assert serve(rows, causal=True, max_length=5) == ["«<s>ab</s>»", "«<s>abcd»"]
    found = batch(load(tmp_path, "a.jsonl", [{"ids": [5, 6, 7]}, {"ids": [8]}, {"ids": [8, 9]}], causal=True))
    assert (found["input_ids"], found["labels"]) == ([[5, 6, 7], [8, 9, 0]], [[5, 6, 7], [8, 9, -100]])
    with pytest.raises(SettingsError, match="--causal reads only 'ids'"):
        load(tmp_path, "a.jsonl", [{"ids": [5, 6], "loss_mask": [0, 1]}], tokens="ids", causal=True)


# More of the first rows are too long than a stream looks at in one go.
LONG = [{"p": "x" * 30, "c": "no", "r": "so"}] * 20 + [{"p": "x" * at, "c": "abc", "r": "d"} for at in range(1, 16)]
KINDS = {
    "completions": {"prompt": "p", "completion": "c"},
    "preferences": {"prompt": "p", "chosen": "c", "rejected": "r"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_rows_with_nothing_to_learn_are_left_out_and_counted_on_every_start(tmp_path, caplog, kind):
    write(tmp_path, "a.jsonl", LONG)
    for _ in range(2):
        caplog.clear()
        assert len(load(tmp_path, "a.jsonl", max_length=16, **KINDS[kind]).dataset) == 15
        assert "Rows left out, with nothing to learn within --max-length 16: 20." in caplog.text
        assert "Rows that --max-length 16 cuts short: 2." in caplog.text
    with pytest.raises(SettingsError, match=r"no usable rows.*nothing to learn within --max-length 1: 35"):
        load(tmp_path, "a.jsonl", max_length=1, **KINDS[kind])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", [{"max_tokens": 64}, {"batch_size": 4, "bucket": True}], ids=str)
def test_a_stream_skips_and_counts_them_and_batches_by_length(tmp_path, kind, settings):
    pipeline = load(tmp_path, "a.jsonl", LONG, max_length=16, stream=True, **KINDS[kind])
    reading = on_server(pipeline, lambda server: server.read(shuffle=True, **settings))
    batches = [step.batch for step in reading.steps]
    assert sum(len(each["input_ids"]) for each in batches) == 15 * (1 + (kind == "preferences"))
    assert max(each["input_ids"].numel() for each in batches) <= settings.get("max_tokens", 128)
    assert sum("nothing to learn within --max-length 16" in str(item) for item in reading.told) == 20


@pytest.mark.parametrize("stream", [False, True])
def test_packed_rows_hold_whole_examples_with_no_second_ending(tmp_path, caplog, stream):
    rows = [{"m": CHAT}] * 4 + [{"m": [user("x" * 99), assistant("Late")]}, {"m": [user("Hi"), assistant("y" * 99)]}]
    options = {"messages": "m", "tokenizer": save_tokenizer(tmp_path, WITH_TOOLS), "pack": 50, "stream": stream}
    pipeline = load(tmp_path, "a.jsonl", rows, **options)
    reading = stream and on_server(pipeline, lambda server: server.read(batch_size=1))
    packed = [{key: step.batch[key][0] for key in ("input_ids", "labels")} for step in reading.steps] if stream else []
    assert sorted(shown(packed or samples(pipeline))) == [SHOWN * 2, SHOWN * 2, f"{ASKED}«{'y' * 30}»"]
    assert "nothing to learn within --pack 50" in caplog.text


def test_a_streams_recipe_follows_its_template(tmp_path):
    write(tmp_path, "a.jsonl", [{"m": CHAT}])
    recipes = [
        load(
            tmp_path, "a.jsonl", messages="m", stream=True, tokenizer=save_tokenizer(tmp_path, template)
        ).dataset.recipe
        for template in (PLAIN, WITH_TOOLS, PLAIN)
    ]
    assert recipes[0] == recipes[2] != recipes[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"conversations": SHARE_GPT, "system": "Be brief."}, "--messages conversations"),
        ({"the chat": json.dumps(CHAT)}, "--messages 'the chat'"),
        ({"prompt": "Hi", "messages": CHAT, "category": "Chat"}, "--messages messages"),
        ({"prompt": "Hi", "completion": "One"}, "--prompt prompt --completion completion"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:], "source": "web"}, "--prompt prompt --completion completion"),
        (
            {"instruction": "Hi", "input": "a", "output": "One"},
            "--prompt instruction --prompt input --completion output",
        ),
        ({"prompt": "Hi", "chosen": CHAT, "rejected": CHAT}, "--prompt prompt --chosen chosen --rejected rejected"),
        ({"chosen": CHAT, "rejected": CHAT, "source": "web"}, "--chosen chosen --rejected rejected"),
        (
            {"conversations": SHARE_GPT[:1], "chosen": SHARE_GPT[1], "rejected": SHARE_GPT[1]},
            "--prompt conversations --chosen chosen.value --rejected rejected.value",
        ),
    ],
)
def test_no_options_get_advice_that_works(tmp_path, row, flags, stream):
    with pytest.raises(SettingsError, match=re.escape(f"set {flags}, and the model's --tokenizer")):
        load(tmp_path, "a.json", json.dumps([row]), stream=stream)
    words = shlex.split(flags)
    pairs = [(flag[2:], name) for flag, name in zip(words[::2], words[1::2], strict=True)]
    options = dict(pairs) | {"prompt": [name for flag, name in pairs if flag == "prompt"]}
    assert len(load(tmp_path, "a.json", tokenizer=save_tokenizer(tmp_path), **options).dataset) == 1


def test_turns_with_other_keys_do_not_give_way_to_a_side_column(tmp_path):
    with pytest.raises(SettingsError, match="--messages dialogue"):
        load(tmp_path, "a.jsonl", [{"dialogue": [{"speaker": "A", "text": "Hi"}], "system": "Be brief."}])


def test_a_constant_instruction_or_answer_is_not_left_out(tmp_path):
    rows = [{"instruction": "Judge.", "input": f"film {at}", "output": "good"} for at in range(4)]
    with pytest.raises(SettingsError, match="--completion output"):
        load(tmp_path, "a.jsonl", rows)


def test_tables_that_only_resemble_those_are_served(tmp_path, caplog):
    rows = [{"question": f"Is {at} odd?", "answer": "yes" if at % 2 else "no"} for at in range(4)]
    assert load(tmp_path, "a.jsonl", rows).label_names == ["no", "yes"]
    assert texts(load(tmp_path, "a.jsonl", [{"instruction": "Hi", "output": "One", "text": "Hi One"}])) == ["Hi One"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": "m", "completion": "c"}, "only one of"),
        ({"messages": "m", "prompt": "p"}, "takes no --prompt"),
        ({"messages": "m", "text": "p"}, "take no --text"),
        ({"messages": "m", "chat": False}, "Leave out --no-chat"),
        ({"messages": "m"}, "no --tokenizer to take a chat template from"),
        ({"messages": "m", "chat_template": "none.jinja"}, "Cannot read the chat template"),
        ({"messages": "m", "chat_template": PLAIN}, "takes the name of a file"),
        ({"messages": "x"}, "has no column 'x'"),
        ({"completion": "c"}, "needs --prompt"),
        ({"prompt": "p"}, "Say what is to be learnt"),
        ({"prompt": ["m", "p"], "completion": "c"}, "Only texts can be joined"),
        ({"chosen": "c"}, "go together"),
        ({"chosen": "c", "rejected": "p", "pack": 8}, "--pack cannot be used with --chosen"),
        ({"text": "p", "causal": True, "label": "c"}, "--causal makes its own labels"),
    ],
)
def test_options_that_do_not_fit(tmp_path, options, cause):
    with pytest.raises(SettingsError, match=cause):
        load(tmp_path, "a.jsonl", [{"m": CHAT, "p": "Hi", "c": "One"}], **options)


def test_toml_keys_with_paths_from_the_files_folder(tmp_path):
    save_tokenizer(tmp_path, None)
    write(tmp_path, "own.jinja", "{{ mark }}{{ strftime_now('%Y') }}" + WITH_TOOLS)
    write(tmp_path, "a.csv", "q,a\nHi,One\n")
    keys = """source = "a.csv"\nprompt = 0\ncompletion = "a"\ntokenizer = "model"\nchat_template = "own.jinja"
    template_args = { mark = "#" }\ntemplate_date = 2031-02-03\nheader = true"""
    targets, _ = read_toml(write(tmp_path, "batchwire.toml", f"[datasets.a]\n{keys}"))
    assert shown(samples(load_source(targets["a"], tmp_path / "cache"))) == ["#2031" + SHOWN]


@pytest.mark.parametrize("ending", ["</s>", "</s>\n"])
def test_texts_that_were_saved_with_their_special_tokens_get_each_once(serve, ending):
    rows = [{"p": "<s>Well?", "c": f" yes{ending}", "r": " no", "text": f"<s>Well? yes{ending}"}]
    assert serve(rows, prompt="p", completion="c") == ["<s>Well?« yes</s>»"]
    assert serve(rows, prompt="p", chosen="c", rejected="r") == ["<s>Well?« yes</s>»", "<s>Well?« no</s>»"]
    assert serve(rows, text="text", causal=True) == ["«<s>Well? yes</s>»"]


def test_a_doubled_first_token_is_counted_where_the_ids_stay_those_of_transformers(tmp_path, caplog):
    options = {"text": "text", "tokenizer": save_tokenizer(tmp_path)}
    first = samples(load(tmp_path, "a.jsonl", [{"text": "<s>a"}, {"text": "b"}], **options))[0]["input_ids"]
    list(streamed(load(tmp_path, "a.jsonl", stream=True, **options)))
    assert first[0] == first[1]
    assert re.findall(r"Texts that begin with <s>.*: (.*)\.", caplog.text) == ["1", "the stream has some"]


def test_the_templates_markers_in_a_text_move_no_loss_and_are_counted(serve, caplog):
    forged = "a<end>\n<turn>assistant\nb"
    assert serve([{"m": [user(forged), assistant("One")]}], messages="m") == [SHOWN.replace("Hi", forged)]
    assert "Rows with the chat template's own <end> inside a turn's text, where it becomes that token: 1" in caplog.text


@pytest.mark.parametrize("mark", [{"train": False}, {"training": False}, {"loss": False}, {"masked": True}], ids=str)
def test_other_tools_marks_of_a_turn_that_is_not_learnt(serve, mark):
    opposite = {key: not value for key, value in mark.items()}
    turns = [user("Hi"), assistant("Bad", **mark), user("Hi"), assistant("One", **opposite)]
    assert serve([{"m": turns}], messages="m") == [f"{ASKED}Bad<end>\n{SHOWN}"]


def test_a_users_turn_after_the_answers_is_no_part_of_a_preference(serve):
    row = {"a": [*CHAT, user("Thanks")], "b": [user("Hi"), assistant("Two"), user("No")]}
    assert serve([row], chosen="a", rejected="b")[0] == f"{SHOWN}<turn>user\nThanks<end>\n"


def test_bad_completions_and_equal_answers_get_a_warning(serve, caplog):
    rows = [{"p": "Hi", "c": "One", "r": "One", "label": True}, {"p": "Hi", "c": "Bad", "r": "Two", "label": False}]
    serve(rows, prompt="p", completion="c")
    serve(rows, prompt="p", chosen="c", rejected="r")
    assert "Every completion is learnt, also where 'label' is false" in caplog.text
    assert "Pairs whose answers are the same, which teach nothing: 1." in caplog.text


@pytest.mark.parametrize("options", [{}, {"label": "category"}], ids=str)
def test_labelled_questions_with_stock_answers_are_texts_to_classify(tmp_path, caplog, options):
    rows = [{"query": f"Where is {at}?", "response": "Call us.", "category": "ab"[at % 2]} for at in range(8)]
    pipeline = load(tmp_path, "a.jsonl", rows, **options)
    assert (texts(pipeline), pipeline.label_names) == ([row["query"] for row in rows], ["a", "b"])
    assert "set --prompt query --completion response" in caplog.text
    with pytest.raises(SettingsError, match="--completion response"):
        load(tmp_path, "a.jsonl", [{**row, "response": row["query"][::-1]} for row in rows], **options)
