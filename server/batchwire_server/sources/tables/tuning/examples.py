"""A row's cells as an example: one text or two, each with the spans that are learnt."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from batchwire_server.collate.tokenize import Frame
from batchwire_server.sources.tables.table import BadRow
from batchwire_server.sources.tables.tuning.columns import TuningColumns
from batchwire_server.sources.tables.tuning.rendering import shared_start
from batchwire_server.sources.tables.tuning.template import ChatTemplate, Rendered
from batchwire_server.sources.tables.tuning.turns import (
    Turn,
    as_tools,
    as_turns,
    is_conversation,
    is_empty_answer,
    name_of,
    reasoning_of,
    spells_turns,
)
from batchwire_server.sources.tables.values import as_text, is_missing, unexpected

_BETWEEN_PROMPTS = "\n\n"
_NO_PROMPT = "the two answers do not begin with the same prompt. Name its column with --prompt."
_EMPTY = "Rows with an empty answer, which teaches the model to say nothing"
_REASONING = "Rows whose reasoning the chat template leaves out, as many do before the user's last turn"
_UNLEARNT = "Rows with text or reasoning of the assistant's that the chat template's marks leave out of the loss"


class Example(NamedTuple):
    """One row, ready to be tokenized."""

    texts: Sequence[Rendered]  # The chosen and the rejected, or only one.
    doubts: Sequence[str]  # What is to be counted and warned of.


class TextExamples:
    """The reader of prompts and answers that are plain text. They are joined with nothing between, as TRL does."""

    def __init__(self, columns: TuningColumns, frame: Frame, ending: str) -> None:
        self._columns, self._frame, self._ending = columns, frame, ending

    def read(self, row: Mapping[str, Any]) -> Example:
        prompt = _joined(row, self._columns.prompt)
        answers = [self._frame.without_closing(_text(row, name)) for name in self._columns.answers]
        if not self._columns.prompt:
            prompt = shared_start(answers).removesuffix(" ")
            answers = [answer.removeprefix(prompt) for answer in answers]
            if not prompt:
                raise BadRow(_NO_PROMPT)
        prompt = self._frame.without_opening(prompt)
        texts = [prompt + answer + self._ending for answer in answers]
        doubts = [] if answers[0].strip() else [_EMPTY]
        return Example([Rendered(text, [(len(prompt), len(text))]) for text in texts], doubts)


class ChatExamples:
    """The reader of conversations, and of texts as their turns."""

    def __init__(self, columns: TuningColumns, templates: Mapping[str, ChatTemplate], pads_objects: bool) -> None:
        self._columns, self._templates, self._pads_objects = columns, templates, pads_objects

    def read(self, row: Mapping[str, Any]) -> Example:
        columns = self._columns
        variables = {name: _variable(row[key]) for key, name in columns.variables.items() if not is_missing(row[key])}
        try:
            tools = None if columns.tools is None else as_tools(row[columns.tools], self._pads_objects)
        except BadRow as fault:
            raise BadRow(f"column {columns.tools!r}: {fault}") from None
        template = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        prompt, answers = self._prompt_and_answers(row)
        prompt = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
        texts, doubts = [], {}
        for name, answer in zip(columns.answers, answers, strict=True):
            try:
                turns = self._with_system(row, prompt + answer)
                text, spans = template.render(turns, {**variables, "tools": tools})
                if not spans:
                    raise BadRow("there is no turn of the assistant's to learn.")
                doubts.update(dict.fromkeys(_left_out(turns, tools or [], Rendered(text, spans))))
                doubts.update(dict.fromkeys(_forged(turns, template.markers)))
            except BadRow as fault:
                raise BadRow(f"column {name!r}: {fault}") from None
            # TRL's DPO counts all that follows the prompt, even the line end after the last token.
            if len(answers) == 2 and _is_learnt(turns[-1]):
                spans[-1] = spans[-1][0], len(text)
            texts.append(Rendered(text, spans))
        if any(map(is_empty_answer, answers[0])):
            doubts[_EMPTY] = None
        return Example(texts, list(doubts))

    def _prompt_and_answers(self, row: Mapping[str, Any]) -> tuple[list[Turn], list[list[Turn]]]:
        names, answer_names = self._columns.prompt, self._columns.answers
        if not names and len(answer_names) == 1:
            return [], [self._conversation(row, answer_names[0])]
        prompt: list[Turn] = []
        if names and spells_turns(row[names[0]]):
            prompt = self._conversation(row, names[0])
        elif names:
            prompt = [{"role": "user", "content": _joined(row, names)}]
        answers = [
            self._conversation(row, name)
            if spells_turns(row[name])
            else [{"role": "assistant", "content": _text(row, name)}]
            for name in answer_names
        ]
        if all(answer[0]["role"] == "assistant" for answer in answers) or (prompt and not _repeats(prompt, answers)):
            if not prompt:
                raise BadRow(_NO_PROMPT)
            return prompt, answers
        # The answers are whole conversations, with the prompt in them.
        said = {turn.get("content", "").strip() for turn in answers[0]}
        if any(turn.get("content", "").strip() not in said for turn in prompt):
            raise BadRow(
                f"{answer_names[0]!r} is a whole conversation, which does not hold the prompt in {names[0]!r}. "
                "To serve it alone, use --messages or, for preferences, set --prompt ''."
            )
        shared = min(map(len, answers)) - 1
        if len(answers) == 2:
            shared = next((at for at in range(shared) if answers[0][at] != answers[1][at]), shared)
        else:
            shared = min(shared, len(prompt))
        if not shared:
            raise BadRow(_NO_PROMPT)
        return answers[0][:shared], [answer[shared:] for answer in answers]

    def _conversation(self, row: Mapping[str, Any], name: str) -> list[Turn]:
        try:
            return as_turns(row[name], self._pads_objects)
        except BadRow as fault:
            raise BadRow(f"column {name!r}: {fault}") from None

    def _with_system(self, row: Mapping[str, Any], turns: list[Turn]) -> list[Turn]:
        if (name := self._columns.system) is None or is_missing(row[name]):
            return turns
        system = _text(row, name)
        if turns[0]["role"] != "system":
            return [{"role": "system", "content": system}, *turns]
        if turns[0]["content"].strip() != system.strip():
            raise BadRow(f"it has a system turn, and {name!r} has another. To use the turn alone, set --system ''.")
        return turns


def _repeats(prompt: list[Turn], answers: list[list[Turn]]) -> bool:
    """Whether the answers begin at the start of the conversation, as they do in UltraFeedback."""
    return prompt[-1]["role"] == "user" and all(answer[0]["role"] in ("system", "user") for answer in answers)


def _is_learnt(turn: Turn) -> bool:
    return turn["role"] == "assistant" and bool(turn.get("weight", 1))


def _forged(turns: Sequence[Turn], markers: Sequence[str]) -> Iterator[str]:
    """The tokenizer cannot tell such text from the template's own, so the model sees a turn begin or end there."""
    for marker in markers:
        if any(marker in turn.get("content", "") for turn in turns):
            yield f"Rows with the chat template's own {marker} inside a turn's text, where it becomes that token"


def _left_out(turns: Sequence[Turn], tools: Sequence[dict[str, Any]], rendered: Rendered) -> Iterator[str]:
    """A template prints only what it knows of, and says nothing of the rest."""
    text, spans = rendered
    learnt = "".join(text[start:end] for start, end in spans)
    if any(name_of(tool) not in text for tool in tools):
        yield "Rows whose tools the chat template leaves out"
    for turn in turns:
        content = turn.get("content", "")
        if turn["role"] == "assistant":
            thought, _, content = content.rpartition("</think>")
            thought = reasoning_of(turn) or thought.rpartition("<think>")[2]
            if isinstance(thought, str) and not _is_printed(thought, text):
                yield _REASONING
            said = (part for part in (thought, content) if isinstance(part, str) and _is_learnt(turn))
            if any(not _is_printed(part, learnt) and _is_printed(part, text) for part in said):
                yield _UNLEARNT
        if not _is_printed(content, text):
            yield f"Rows with a turn of the role {turn['role']!r} whose text the chat template changes or leaves out"


def _is_printed(content: str, text: str) -> bool:
    content = content.strip()
    return content in text or json.dumps(content, ensure_ascii=False)[1:-1] in text


def _variable(cell: Any) -> Any:
    """A CSV file has only texts, and `False` as one would be true."""
    return {"true": True, "false": False}.get(cell.lower(), cell) if isinstance(cell, str) else cell


def _joined(row: Mapping[str, Any], names: Sequence[str]) -> str:
    parts = [_text(row, name) for name in names if not is_missing(row[name])]
    if names and not parts:
        raise BadRow(f"column {names[0]!r}: expected a prompt but found no value.")
    return _BETWEEN_PROMPTS.join(parts)


def _text(row: Mapping[str, Any], name: str) -> str:
    """An answer such as 42 is a number in JSON. A list of texts is no text: it may be turns with no roles."""
    try:
        if is_conversation(cell := row[name]):
            raise BadRow("found a conversation, where the rows above have text. To serve both as turns, set --chat.")
        if isinstance(cell, list):
            raise unexpected("text or a list of turns", cell)
        return str(cell) if type(cell) in (int, float) else as_text(cell)
    except BadRow as fault:
        raise BadRow(f"column {name!r}: {fault}") from None
