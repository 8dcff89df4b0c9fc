"""The assistant's turns are found in templates of every shape, and a template comes from wherever it is kept."""

import json
from datetime import date

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from batchwire.errors import SettingsError
from batchwire_server.sources.tables.tuning.template import ChatTemplate
from tests.support.chats import PLAIN, SPECIAL, WITH_TOOLS, assistant, save_tokenizer, shown, user
from tests.support.files import load, samples, write

CHAT = [user("Hi"), assistant("One"), user("More"), assistant("Two")]
SHOWN = "<turn>user\nHi<end>\n<turn>assistant\n«One<end>»\n<turn>user\nMore<end>\n<turn>assistant\n«Two<end>»\n"
PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
TURN = "<turn>{{ m.role }}\n{{ m.content }}<end>\n"


def each_turn(answer, other=TURN, after=PROMPT):
    branches = "{% if m.role == 'assistant' %}" + answer + "{% else %}" + other + "{% endif %}"
    return "{% for m in messages %}" + branches + "{% endfor %}" + after


def serve(folder, template, turns=CHAT, **options):
    tokenizer = save_tokenizer(folder, template)
    pipeline = load(folder, "a.jsonl", [{"messages": turns}], messages="messages", tokenizer=tokenizer, **options)
    return shown(samples(pipeline))[0]


ALIKE = {
    "plain": each_turn(TURN),
    "marked": each_turn("<turn>assistant\n{% generation %}{{ m.content }}<end>{% endgeneration %}{{ '\\n' }}"),
    "marks around the header": each_turn(
        "{% generation %}<turn>assistant\n{{ m.content }}<end>{% endgeneration %}{{ '\\n' }}"
    ),
    "marks before the end": each_turn("<turn>assistant\n{% generation %}{{ m.content }}{% endgeneration %}<end>\n"),
    "two marks a turn": each_turn(
        "<turn>assistant\n{% generation %}{{ m.content }}{% endgeneration %}"
        "{% generation %}<end>{% endgeneration %}{{ '\\n' }}"
    ),
    "no generation prompt": each_turn(TURN, after=""),
    "a macro": "{% macro turn(m) %}" + TURN + "{% endmacro %}" + each_turn("{{ turn(m) }}"),
    "by index": "{% for i in range(messages | length) %}{% set m = messages[i] %}" + TURN + "{% endfor %}" + PROMPT,
    "printed at the end": "{% set all %}" + each_turn(TURN) + "{% endset %}{{ all }}",
    "looking around": each_turn("{% for n in messages %}{% endfor %}" + TURN + "{% continue %}"),
}


@pytest.mark.parametrize("shape", ALIKE)
def test_the_loss_covers_each_answer_and_its_end_but_no_header(tmp_path, shape):
    assert serve(tmp_path, ALIKE[shape]) == SHOWN


@settings(max_examples=60, derandomize=True, deadline=None)
@example("marks before the end", [(True, "")])
@given(
    st.sampled_from(sorted(ALIKE)),
    st.lists(st.tuples(st.booleans(), st.text("a\n é<>", max_size=4) | st.just("assistant")), min_size=1, max_size=5),
)
def test_any_order_of_turns_and_any_text(shape, said):
    turns = [assistant(text) if is_answer else user(text) for is_answer, text in said]
    text, spans = ChatTemplate("it", ALIKE[shape], {}, date(2024, 1, 1), SPECIAL).render(turns, {})
    assert [text[start:end] for start, end in spans] == [f"{text}<end>" for is_answer, text in said if is_answer]


def test_a_header_that_is_printed_with_the_turn_before(tmp_path):
    template = each_turn("{{ m.content }}{{ eos_token }}", "[Q] {{ m.content }} [A]", "")
    assert serve(tmp_path, template) == "[Q] Hi [A]«One</s>»[Q] More [A]«Two</s>»"


def test_text_after_the_last_turn_is_not_learnt(tmp_path):
    template = each_turn(TURN, after="{% if add_generation_prompt %}<turn>assistant\n{% else %}</s>{% endif %}")
    assert serve(tmp_path, template) == SHOWN + "</s>"


def test_a_default_system_prompt_is_not_learnt_with_a_greeting(tmp_path):
    template = each_turn("{% if loop.first %}<turn>system\nBe kind<end>\n{% endif %}" + TURN)
    assert serve(tmp_path, template, CHAT[1:2]) == "<turn>system\nBe kind<end>\n<turn>assistant\n«One<end>»\n"


def test_turns_with_no_end_token_learn_the_next_header_and_are_warned_of(tmp_path, caplog):
    template = each_turn("<end>{{ m.content }}", "<turn>{{ m.content }}", "{{ '<end>' * add_generation_prompt }}")
    assert serve(tmp_path, template) == "<turn>Hi<end>«One<turn>»More<end>«Two»"
    assert "may not learn to stop" in caplog.text


REWRITTEN = "<turn>assistant\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}<end>\n"
THOUGHTS = [user("Hi"), assistant("<think>Hm</think>One"), user("More"), assistant("<think>b</think>Two")]


def test_a_template_that_rewrites_earlier_turns(tmp_path, caplog):
    assert serve(tmp_path, each_turn(REWRITTEN), THOUGHTS) == SHOWN.replace("Two", "<think>b</think>Two")
    assert "reasoning the chat template leaves out, as many do before the user's last turn: 1." in caplog.text


def test_what_the_generation_prompt_gives_is_not_learnt(tmp_path):
    template = each_turn(REWRITTEN, after=PROMPT.replace("\n", "\n<think>"))
    assert serve(tmp_path, template, THOUGHTS) == SHOWN.replace("«Two", "<think>«b</think>Two")


def test_a_rewriting_that_cannot_be_followed_is_refused(tmp_path):
    with pytest.raises(SettingsError, match=r"line 1.*prints turn 2 differently.*\{% generation %\}"):
        serve(tmp_path, "{% set all %}" + each_turn(REWRITTEN) + "{% endset %}{{ all }}", THOUGHTS)


def test_a_result_inside_the_assistants_turn_is_refused(tmp_path):
    result = "{% if loop.nextitem and loop.nextitem.role == 'tool' %}{{ loop.nextitem.content }}{% endif %}"
    template = each_turn(TURN + result, "{% if m.role == 'user' %}" + TURN + "{% endif %}")
    assert serve(tmp_path, template) == SHOWN
    with pytest.raises(SettingsError, match="prints tools' results as part of the assistant's turn"):
        serve(tmp_path, template, [*CHAT, {"role": "tool", "content": "3"}])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}\n{{ m.content }", "line 2"),
        ("{{ messages[0].content }}", "turns cannot be found"),
        ("{{ messages.append(1) }}" + PLAIN, "unsafe"),
        ("{{ messages.__class__.__name__ }}" + PLAIN, "unsafe"),
        ("{{ [1, 2] | random }}" + PLAIN, "random"),
        ("{{ raise_exception('Too long') if messages[0].content == 'Hi' }}" + PLAIN, "line 1.*refused it: Too long"),
        (None, "has no chat template.*--chat-template"),
    ],
)
def test_templates_that_cannot_be_used(tmp_path, template, cause):
    with pytest.raises(SettingsError, match=cause):
        serve(tmp_path, template)


def test_the_date_is_fixed_and_variables_can_be_set(tmp_path, caplog):
    template = "{{ strftime_now('%d %b %Y') }}{{ '!' if loud else '.' }}" + each_turn(TURN)
    assert serve(tmp_path, template, template_args=["loud=False"]) == "26 Jul 2024." + SHOWN
    found = serve(tmp_path, template, template_date="2031-02-03", template_args=["loud=true", "lout=1"])
    assert found == "03 Feb 2031!" + SHOWN
    assert "no use for --template-arg 'lout'" in caplog.text


def test_a_file_beside_the_tokenizer_wins_and_an_edit_is_noticed(tmp_path):
    for mark in "AB":
        write(tmp_path, "model/chat_template.jinja", mark + each_turn(TURN))
        assert serve(tmp_path, PLAIN) == mark + SHOWN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_of_ones_own_as_windows_saves_it(tmp_path, encoding):
    path = write(tmp_path, "own.jinja", (each_turn(TURN) + "\n").replace("\n", "\r\n").encode(encoding))
    assert serve(tmp_path, None, chat_template=str(path)) == SHOWN


def test_the_template_of_another_tokenizer(tmp_path):
    other = save_tokenizer(tmp_path / "other", each_turn(TURN))
    for name in (other, f"{other}/tokenizer_config.json"):
        assert serve(tmp_path, None, chat_template=name) == SHOWN


def test_the_template_for_tools_is_taken_where_a_row_has_some(tmp_path):
    templates = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": WITH_TOOLS}]
    rows = [{"messages": CHAT, "tools": []}, {"messages": CHAT, "tools": [{"name": "f"}]}]
    pipeline = load(tmp_path, "a.jsonl", rows, messages="messages", tokenizer=save_tokenizer(tmp_path, templates))
    assert shown(samples(pipeline)) == ["<s>" + SHOWN, f"<turn>tools\n{json.dumps(rows[1]['tools'])}<end>\n" + SHOWN]


def test_a_bare_tokenizer_file_is_asked_for_the_token_that_it_does_not_name(tmp_path):
    options = {"messages": "messages", "chat_template": str(write(tmp_path, "own.jinja", PLAIN))}
    options["tokenizer"] = save_tokenizer(tmp_path) + "/tokenizer.json"
    (tmp_path / "model/tokenizer_config.json").unlink()
    for more in ({}, {"end_token": "</s>"}):
        with pytest.raises(SettingsError, match="--template-arg 'bos_token=<s>'"):
            load(tmp_path, "a.jsonl", [{"messages": CHAT}], **options, **more)
    assert shown(samples(load(tmp_path, "a.jsonl", template_args=["bos_token=<s>"], **options))) == ["<s>" + SHOWN]


def test_bytes_need_no_tokenizer(tmp_path):
    template = write(tmp_path, "own.jinja", "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    rows = [{"messages": [user("é"), assistant("à")]}]
    [sample] = samples(load(tmp_path, "a.jsonl", rows, messages="messages", chat_template=str(template)))
    assert bytes(sample["input_ids"].tolist()).decode() == "user: é\nassistant: à\n"
    assert bytes(sample["labels"][sample["labels"] >= 0].tolist()).decode() == " à\n"


def test_a_header_whose_end_only_some_turns_have(tmp_path):
    answer = "<turn>assistant\n{{ '' if 'k>' in m.content else '<think></think>' }}{{ m.content }}<end>\n"
    template = each_turn(answer, after=PROMPT.replace("\n", "\n<think>"))
    found = serve(tmp_path, template, [user("Hi"), assistant("Hm</think>One")])
    assert found == "<turn>user\nHi<end>\n<turn>assistant\n«Hm</think>One<end>»\n"


def test_reasoning_that_the_marks_leave_out_is_counted(tmp_path, caplog):
    answer = "<turn>assistant\n{{ m.reasoning_content }}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    assert serve(tmp_path, each_turn(answer), [user("Hi"), assistant("One", reasoning="Hm")]).endswith("Hm«One<end>»")
    assert "the chat template's marks leave out of the loss: 1." in caplog.text
