"""The columns of a table for fine-tuning, and the advice for one that is served with none named."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from shlex import quote
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.table import Table, listed, loose
from batchwire_server.sources.tables.tuning.turns import is_conversation
from batchwire_server.sources.tables.values import is_missing, is_number

Cells = Mapping[str, Sequence[Any]]  # Those of each column's first rows that are not empty.

_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
_CONTEXTS = ("input", "context")
_COMPLETIONS = ("completion", "output", "response", "answer", "solution", "targets")
_SYSTEMS = ("system", "system_prompt", "system_message")
_TOOLS = ("tools", "functions")
_CHATS = ("messages", "conversation", "conversations", "dialog", "dialogue", "chat", "turns")
_VARIABLES = "chat_template_kwargs."  # TRL's column, whose keys are columns of their own here.


@dataclass(frozen=True)
class TuningColumns:
    """The columns that make up an example, by their names in the first file."""

    prompt: list[str]
    answers: list[str]  # The conversation, or the completion, or the chosen and the rejected answer.
    system: str | None
    tools: str | None
    variables: dict[str, str]  # Of the template, by column.
    is_chat: bool  # Else an example is plain text.

    @property
    def names(self) -> list[str]:
        return [*self.prompt, *self.answers, *self.optional]

    @property
    def optional(self) -> list[str]:
        """Those that a file may lack."""
        return [*filter(None, [self.system, self.tools]), *self.variables]


def check_tuning(options: TableOptions) -> None:
    """Refuses options that contradict each other, before any file is read."""
    kinds = [options.messages, options.completion, options.chosen or options.rejected]
    others = options.text or options.tokens or options.features or any(options.label) or options.causal
    for_chat = options.chat or options.chat_template or options.template_args or options.template_date
    problems = [
        (sum(map(bool, kinds)) > 1, "Give only one of --messages, --completion, and --chosen with --rejected."),
        (options.messages and options.prompt, "--messages is the whole conversation, so it takes no --prompt."),
        (
            options.completion and not any(options.prompt),
            "--completion needs --prompt. To learn a whole text, use --text.",
        ),
        (bool(options.chosen) != bool(options.rejected), "--chosen and --rejected go together."),
        (options.chosen and options.pack, "--pack cannot be used with --chosen: DPO compares two answers row by row."),
        (
            (options.tuning_columns or for_chat) and not any(kinds),
            "Say what is to be learnt, with --messages, --completion, or --chosen and --rejected.",
        ),
        (
            any(kinds) and (others or options.combine or options.label_kind or options.labels_from),
            "--messages, --completion and --chosen make their own tokens and labels, so they take no --text, "
            "--tokens, --features, --causal or options of labels.",
        ),
        (options.end_token and not options.tokenizer, "--end-token needs --tokenizer."),
    ]
    for found, message in problems:
        if found:
            raise SettingsError(message)


def choose_columns(table: Table, sample: list[list[Any]], options: TableOptions) -> tuple[TuningColumns, list[str]]:
    """The columns, and those that are left out though they seem to be part of the prompt."""
    values = {
        name: [cell for cell in cells if not is_missing(cell)]
        for name, cells in zip(table.columns, sample, strict=True)
    }

    def find(name: str) -> str:
        return table.columns[table.position(name)]

    def chosen(given: str | None, usual: Sequence[str]) -> str | None:
        if given is not None:
            return find(given) if given else None
        # One that the top of the data lacks may come further down, where other data was appended.
        found = _named({name: cells for name, cells in values.items() if name not in prompt + answers}, usual)
        return found or next((name for name in usual if name not in map(loose, values)), None)

    prompt = [find(name) for name in options.prompt if name]
    answers = [find(name) for name in (options.messages, options.completion, options.chosen, options.rejected) if name]
    if options.chosen and not options.prompt and (usual := _named(values, ["prompt"])) and usual not in answers:
        prompt = [usual]
    conversations = [name for name in prompt + answers if _holds_conversations(values[name])]
    if len(prompt) > 1 and set(prompt) & set(conversations):
        raise SettingsError(
            f"Only texts can be joined, and {conversations[0]!r} holds conversations. Give one --prompt."
        )
    needs_template = options.messages or conversations or options.system or options.tools or options.chat_template
    if needs_template and options.chat is False:
        raise SettingsError(
            "Conversations, --system, --tools and --chat-template need a template. Leave out --no-chat."
        )
    if needs_template or options.chat:
        variables = {name: name.removeprefix(_VARIABLES) for name in values if name.startswith(_VARIABLES)}
        system, tools = chosen(options.system, _SYSTEMS), chosen(options.tools, _TOOLS)
        columns = TuningColumns(prompt, answers, system, tools, variables, is_chat=True)
    else:
        columns = TuningColumns(prompt, answers, None, None, {}, is_chat=False)
    telling = ["history", "documents", *(*_PROMPTS, *_CONTEXTS) * bool(prompt)]
    telling += [*_SYSTEMS * (options.system is None), *_TOOLS * (options.tools is None)]
    return columns, [
        name
        for name in values
        if name not in columns.names and loose(name).partition(".")[0] in telling and any(values[name])
    ]


def tuning_advice(columns: Cells) -> dict[str, str] | None:
    """The options for a table that seems to be for fine-tuning. A second `--prompt` is under `context`."""
    # By its name, even one whose turns have other keys. `--messages` then says which it takes.
    conversations = [
        name
        for name, cells in columns.items()
        if _holds_conversations(cells) or (loose(name) in _CHATS and re.match(r"\s*\[\s*\{", str(cells[0])))
    ]
    texts = {name: cells for name, cells in columns.items() if name in conversations or _holds_texts(cells)}
    prompt = _named(texts, _PROMPTS)
    prompts: Sequence[str | None]
    prompts = [prompt, _named({name: texts[name] for name in texts if name != prompt}, _CONTEXTS)] if prompt else []
    answers = {role: _named(columns, [role, f"{role}.value", f"{role}.content"]) for role in ("chosen", "rejected")}
    if all(answers.values()):
        prompts = prompts or [name for name in conversations if name not in answers.values()][:1]
    elif prompt and (completion := _named(texts, _COMPLETIONS)) and set(conversations) <= {prompt, completion}:
        answers = {"completion": completion}
    elif conversations:
        prompts, answers = [], {"messages": conversations[0]}
    else:
        return None
    flags = dict(zip(("prompt", "context"), prompts, strict=False)) | answers
    return {flag: name for flag, name in flags.items() if name}


def spelt(flags: Mapping[str, str]) -> str:
    return " ".join(f"--{flag.replace('context', 'prompt')} {quote(name)}" for flag, name in flags.items())


def refusal(table: Table, flags: Mapping[str, str]) -> SettingsError:
    return SettingsError(
        f"{table.path} looks like data for fine-tuning. For that, set {spelt(flags)}, and the model's --tokenizer. "
        f"Or name what to serve with --text and --label. Its columns are {listed(table.columns)}."
    )


def _named(columns: Cells, usual: Sequence[str]) -> str | None:
    return next((name for wanted in usual for name in columns if loose(name) == wanted), None)


def _holds_conversations(cells: Sequence[Any]) -> bool:
    return sum(map(is_conversation, cells[:50])) > len(cells[:50]) / 2


def _holds_texts(cells: Sequence[Any]) -> bool:
    return sum(isinstance(cell, str) and not is_number(cell) for cell in cells) > len(cells) / 2
