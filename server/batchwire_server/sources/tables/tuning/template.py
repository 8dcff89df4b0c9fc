"""A conversation as its chat template prints it, with the spans that the assistant wrote.

A span runs from after a turn's header to the end of its end-of-turn token. It is found in the one rendering of the
conversation, so a template may print a turn differently once others follow it, as those of reasoning models do. There
are three ways to find the turns, and a template gets the first that is right for a conversation of known texts.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from typing import Any, Literal, NamedTuple

from jinja2 import TemplateSyntaxError

from batchwire.errors import SettingsError
from batchwire_server.sources.tables.table import BadRow
from batchwire_server.sources.tables.tuning.rendering import Span, Trace, compiled, render, shared_start
from batchwire_server.sources.tables.tuning.turns import Turn, is_empty_answer, name_of, with_parsed_arguments

# By `{% generation %}` blocks, by the passes of the loop over the turns, or by rendering ever more of the turns.
Way = Literal["marks", "passes", "prefixes"]
Variables = Mapping[str, Any]

_MARK_THEM = (
    "Give --chat-template a copy with {% generation %} and {% endgeneration %} around what the assistant writes."
)
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*$")

_CHAT: list[Turn] = [{"role": role, "content": f"Qz{number}"} for number, role in enumerate(["user", "assistant"] * 2)]
_ID, _ARGUMENTS = "Qz1234567", {"Qzkey": "Qzvalue"}
_PARAMETERS = {"type": "object", "properties": {"Qzkey": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "Qztool", "description": "A tool.", "parameters": _PARAMETERS}}]


def _tool_chat(arguments: Any) -> list[Turn]:
    call = {"type": "function", "id": _ID, "function": {"name": "Qztool", "arguments": arguments}}
    result = {"role": "tool", "name": "Qztool", "tool_call_id": _ID, "content": "Qzresult"}
    return [_CHAT[0], {"role": "assistant", "content": "", "tool_calls": [call]}, result, _CHAT[3]]


class Rendered(NamedTuple):
    """A text, and the parts of it that are learnt."""

    text: str
    spans: list[Span]


class ChatTemplate:
    """A chat template, and what trying it has shown.

    Args:
        name: What messages call it.
        variables: Its special tokens, and what the user has set.
        stops: The tokenizer's added tokens, of which one ends a turn.
    """

    def __init__(self, name: str, source: str, variables: Variables, today: date, stops: Collection[str]) -> None:
        self._name, self._source, self._variables, self._today = name, source, variables, today
        self._stops = tuple(sorted((stop for stop in stops if stop.strip()), key=len, reverse=True))
        self._way: Way = "marks"
        self._header = ""  # What each of the assistant's turns begins with.
        self._prompts: list[str] = []  # What the model is given of its turn: the header, and perhaps `<think>`.
        self._closers = self._stops  # Those that end the assistant's turns.
        try:
            compiled(source)
            sample = self._choose_way()
        except TemplateSyntaxError as error:
            raise SettingsError(f"{name}, line {error.lineno}: {error.message}") from None
        except BadRow as fault:
            raise SettingsError(f"{name} cannot print a plain conversation: {fault}") from None
        said = [sample.text[start:end].rstrip() for start, end in sample.spans]
        self.ends_turns = said[-1].endswith(self._stops)
        self._closers = tuple(stop for stop in self._stops if self.ends_turns and any(s.endswith(stop) for s in said))
        # The special tokens that begin a text or a turn, or end a turn.
        openers = (stop for stop in self._stops if sample.text.startswith(stop) or self._header.startswith(stop))
        self.markers = sorted({*self._closers, *openers})
        as_object, as_text = (self._tool_text(arguments) for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS)))
        # Most templates would quote a text of JSON once more, and a few take nothing else.
        self._parses_arguments = as_object is not None and as_object != as_text
        self._keeps_results_apart = self._try_tools(json.dumps(_ARGUMENTS) if as_object is None else _ARGUMENTS)

    def render(self, turns: Sequence[Turn], variables: Variables) -> Rendered:
        """The spans are those of the assistant's turns, less any whose `weight` is 0."""
        if not self._keeps_results_apart and any(turn["role"] == "tool" for turn in turns):
            raise BadRow(f"the chat template prints tools' results as part of the assistant's turn. {_MARK_THEM}")
        if self._parses_arguments:
            turns = list(map(with_parsed_arguments, turns))
        text, spans = self._spans(turns, variables)
        for name in (name_of(call) for turn in turns for call in turn.get("tool_calls", ())):
            if not any(name in text[start:end] for start, end in spans):
                raise BadRow(
                    f"the chat template leaves out the call of {name!r}. Give --chat-template one that has tools."
                )
        weights = [turn.get("weight", 1) for turn in turns if turn["role"] == "assistant"]
        if all(weights):
            return Rendered(text, spans)
        if len(spans) != len(weights):
            raise BadRow(
                f"the chat template prints the assistant's {len(weights)} turns as {len(spans)}, so those that are not "
                "to be learnt cannot be told from the others."
            )
        return Rendered(text, [span for span, weight in zip(spans, weights, strict=True) if weight])

    def _choose_way(self) -> Rendered:
        ways: tuple[Way, ...] = ("marks", "passes", "prefixes")
        self._trace(_CHAT, {})
        for self._way in ways:
            self._prompts, self._header = [], ""
            try:
                self._learn_header()
                sample = self._spans(_CHAT, {})
            except BadRow:
                continue
            said = [re.findall(r"Qz\d", sample.text[start:end]) for start, end in sample.spans]
            if list(filter(None, said)) == [[turn["content"]] for turn in _CHAT[1::2]]:
                return sample
        raise SettingsError(f"The assistant's turns cannot be found in what {self._name} prints. {_MARK_THEM}")

    def _learn_header(self) -> None:
        """It is what the generation prompt shares with a turn, whether that is the last or not."""
        (short, first), (long, both) = self._turns(_CHAT[:2], {}), self._turns(_CHAT, {})
        if not first or not both:
            raise BadRow("no turn was found.")
        start = first[0][0]
        prompt = self._trace(_CHAT[:1], {"add_generation_prompt": True}).text
        leads = [text[slice(*spans[0])].partition("Qz1")[0] for text, spans in ((short, first), (long, both))]
        if prompt.startswith(short[:start]) and prompt[start:].strip():
            given = prompt[start:]
        else:  # The template has no generation prompt, or prints the header with the turn before.
            has_none = self._way != "marks" and prompt == self._trace(_CHAT[:1], {}).text
            given = shared_start(leads).rstrip(" ") if has_none else ""
        shared = shared_start([given, *leads])
        self._prompts, self._header = [given], shared if shared == given else _UNFINISHED_TAG.sub("", shared)

    def _tool_text(self, arguments: Any) -> str | None:
        try:
            return self._trace(_tool_chat(arguments), {"tools": _TOOLS}).text
        except BadRow:
            return None

    def _try_tools(self, arguments: Any) -> bool:
        """Learns what the model is given after a tool's result. Returns whether no span holds the result."""
        turns = _tool_chat(arguments)
        try:
            text, spans = self._turns(turns, {"tools": _TOOLS})
            prompt = self._trace(turns[:3], {"tools": _TOOLS, "add_generation_prompt": True}).text
        except BadRow:  # A row with tools will fail in the same way.
            return True
        if spans and prompt.startswith(text[: spans[-1][0]]):
            self._prompts.append(prompt[spans[-1][0] :])
        return not any("Qzresult" in text[start:end] for start, end in spans)

    def _spans(self, turns: Sequence[Turn], variables: Variables) -> Rendered:
        text, spans = self._turns(turns, variables)
        limits = [start for start, _ in spans[1:]] + [len(text)]
        trimmed = (
            (self._start(text, start, end), self._end(text, start, end, limit))
            for (start, end), limit in zip(spans, limits, strict=False)
        )
        return Rendered(text, [(start, end) for start, end in trimmed if end > start])

    def _turns(self, turns: Sequence[Turn], variables: Variables) -> Rendered:
        """With spans that may still hold the header, and what parts one turn from the next."""
        trace = self._trace(turns, variables)
        if self._way == "marks":
            # An empty block is reasoning that the turn lacks, or an answer of which only the end is left.
            keeps_empty = any(map(is_empty_answer, turns))
            return Rendered(trace.text, [(start, end) for start, end in trace.marked if end > start or keeps_empty])
        if self._way == "passes":
            return Rendered(trace.text, trace.passes)
        spans = []
        for at in (at for at, turn in enumerate(turns) if turn["role"] == "assistant"):
            before, after = (self._trace(turns[:count], variables).text if count else "" for count in (at, at + 1))
            if not (trace.text.startswith(after) and after.startswith(before)):
                raise BadRow(f"the chat template prints turn {at + 1} differently once others follow. {_MARK_THEM}")
            spans.append((len(before), len(after)))
        return Rendered(trace.text, spans)

    def _start(self, text: str, start: int, end: int) -> int:
        # A header may go on with what not every turn has, such as `<think>`.
        role = "".join(self._header.partition("\n")[:2]) if self._header.split("\n")[0].strip() else self._header
        if self._way != "marks" and role:
            # The first pass may print a default system prompt too.
            start = max(start, text.find(role, start, end))
        given = (shared_start([prompt, text[start : min(end, start + len(prompt))]]) for prompt in self._prompts)
        shared = max(given, key=len, default="")
        if shared not in self._prompts:
            shared = _UNFINISHED_TAG.sub("", shared) if shared.startswith(role) else ""
        return start + len(shared)

    def _end(self, text: str, start: int, end: int, limit: int) -> int:
        turn = text[start:end].rstrip()
        if not turn.endswith(self._closers):
            # The token that stops the model lies outside the marks or, where turns have none, begins the next turn.
            rest = text[end:limit].lstrip()
            if stop := next((stop for stop in self._closers or self._stops if rest.startswith(stop)), None):
                return limit - len(rest) + len(stop)
        return start + len(turn) if self._way != "marks" and turn.endswith(self._stops) else end

    def _trace(self, turns: Sequence[Turn], variables: Variables) -> Trace:
        given = {"tools": None, "documents": None, **self._variables, "add_generation_prompt": False, **variables}
        try:
            return render(self._source, {**given, "messages": list(turns)}, self._today)
        except Exception as error:  # A template is a program, and may fail as any does.
            if any("content" not in turn for turn in turns):
                return self._trace([{"content": "", **turn} for turn in turns], variables)
            raise BadRow(f"the chat template refused it: {str(error).rstrip('.') or repr(error)}.") from None
