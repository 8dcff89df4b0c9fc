"""The way from a table's cells to the fields that a language model is fine-tuned on."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import IGNORED_LABEL
from batchwire_server.collate.pairs import SIDES
from batchwire_server.collate.tokenize import Frame
from batchwire_server.collate.tokenizer_files import chat_templates, read_tokenizer
from batchwire_server.sources.files import Caution, Note
from batchwire_server.sources.tables.formats.columnar import SchemaTable
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.table import Table, listed, loose
from batchwire_server.sources.tables.tuning.columns import TuningColumns, choose_columns
from batchwire_server.sources.tables.tuning.examples import ChatExamples, Example, TextExamples
from batchwire_server.sources.tables.tuning.rendering import shared_start
from batchwire_server.sources.tables.tuning.template import ChatTemplate, Rendered
from batchwire_server.sources.tables.tuning.tokens import ByteSpans, HuggingFaceSpans, Marked, SpanTokenizer
from batchwire_server.sources.tables.values import as_text

NOTHING_TO_LEARN = "nothing to learn"
# Fixed, so that every day and every server has the same batches. Llama 3's templates print it when they have no clock.
_TODAY = "2024-07-26"
_ALIKE = "Pairs whose answers are the same, which teach nothing"
_LEAST_PROMPT = 8  # Characters. Two answers may well share fewer by chance.


class Sample(NamedTuple):
    """One row's tokens."""

    fields: dict[str, NDArray[Any]]
    doubts: list[str]  # What is to be counted and warned of.
    lack: str | None = None  # Why it is left out.


class TuningTask:
    """What is settled for all rows of a table for fine-tuning. It holds no state, so threads may share it."""

    def __init__(self, table: Table, sample: list[list[Any]], options: TableOptions, note: Note) -> None:
        columns, left_out = choose_columns(table, sample, options)
        self.columns, self.is_pairs, self._is_chat = columns.names, len(columns.answers) == 2, columns.is_chat
        self.optional = columns.optional
        # An answer that is split over two rows would be learnt without its prompt.
        limits = {length: flag for flag, length in (("--max-length", options.max_length), ("--pack", options.pack))}
        self.max_length = min(filter(None, limits), default=None)
        self._limit = f"{limits.get(self.max_length)} {self.max_length}"
        files = None if options.tokenizer is None else read_tokenizer(options.tokenizer, options.end_token)
        self._tokenizer: SpanTokenizer = ByteSpans() if files is None else HuggingFaceSpans(files)
        self._examples: ChatExamples | TextExamples
        if columns.is_chat:
            self._examples = ChatExamples(columns, self._templates(options, note), isinstance(table, SchemaTable))
        else:
            frame = Frame(self._tokenizer.opening, self._tokenizer.end_token() or "")
            self._examples = TextExamples(columns, frame, self._ending(note))
            _check_shared_prompt(table, sample, columns)
            note("Prompts and answers are joined as plain text. To make them turns of a conversation, set --chat.")
        named = {table.columns[table.position(name)] for name in options.tuning_columns}
        if unnamed := [name for name in table.columns if name in self.columns and name not in named]:
            note(f"Chose {listed(unnamed)} too, by name.")
        if left_out:
            note(
                Caution(
                    f"Left out, though it may be part of the prompt: {listed(left_out)}. "
                    "To use such a column, repeat --prompt, or set --system."
                )
            )
        if unused := [name for name in table.columns if name not in self.columns + left_out]:
            note(f"Columns that are not served: {listed(unused, 10)}.")
        if options.completion:
            _warn_of_verdicts(table, sample, unused, note)
        self.recipe = [astuple(columns), tuning_recipe(options)]

    def parse(self, cells: Sequence[Any]) -> Example:
        example = self._examples.read(dict(zip(self.columns, cells, strict=True)))
        for text, _ in example.texts:
            as_text(text)
        return example

    def samples(self, examples: Sequence[Any]) -> list[Sample]:
        texts = [Rendered(*text) for texts, _ in examples for text in texts]
        marked = self._tokenizer.mark(texts, is_chat=self._is_chat)
        samples = []
        for (_, doubts), *sides in zip(examples, *[iter(marked)] * (1 + self.is_pairs), strict=True):
            if self.is_pairs:
                _start_together(*sides)
            kept = [Marked(ids[: self.max_length], learnt[: self.max_length]) for ids, learnt in sides]
            is_cut = self.max_length is not None and any(len(side.ids) > self.max_length for side in sides)
            # Nothing predicts the first token. A batch of rows with no other would have a loss of NaN.
            if not all(side.learnt[1:].any() for side in kept) or (is_cut and _are_alike(kept)):
                samples.append(Sample(_fields(kept), [], NOTHING_TO_LEARN + f" within {self._limit}" * is_cut))
            else:
                doubts = [*doubts, *[f"Rows that {self._limit} cuts short"] * is_cut, *[_ALIKE] * _are_alike(kept)]
                samples.append(Sample(_fields(kept), doubts))
        return samples

    def length(self, fields: Mapping[str, NDArray[Any]]) -> int:
        """A pair is two rows of its batch, each padded to the longer, and `max_tokens` must bound them both."""
        return max(map(len, fields.values())) * (1 + self.is_pairs)

    def _ending(self, note: Note) -> str:
        if (ending := self._tokenizer.ending()) is None and self._tokenizer.added:
            note(Caution("The tokenizer has no end token, so the model does not learn to stop. Set --end-token."))
        return ending or ""

    def _templates(self, options: TableOptions, note: Note) -> dict[str, ChatTemplate]:
        origin, sources = options.chat_template or options.tokenizer, _template_sources(options)
        if "default" not in sources:
            lack = (
                f"{origin} has no chat template" if origin else "There is no --tokenizer to take a chat template from"
            )
            raise SettingsError(
                f"{lack}. Name an instruction-tuned model's --tokenizer, or give --chat-template a Jinja file."
            )
        tokenizer, today = self._tokenizer, date.fromisoformat(options.template_date or _TODAY)
        variables = {**tokenizer.special, **options.template_args}
        text = " ".join(sources.values())
        if "eos_token" in text and "eos_token" not in variables:
            variables["eos_token"] = tokenizer.end_token() or ""
        if "bos_token" in text and "bos_token" not in variables and tokenizer.is_bare:
            raise SettingsError(
                f"The chat template prints bos_token, and {options.tokenizer} does not say which that is. Put the "
                "model's tokenizer_config.json beside it, or name it, as in --template-arg 'bos_token=<s>'."
            )
        if unread := [name for name in options.template_args if name not in text]:
            note(Caution(f"The chat template has no use for --template-arg {listed(unread)}."))
        templates: dict[str, ChatTemplate] = {
            key: ChatTemplate(f"The chat template of {origin}", sources[key], variables, today, tokenizer.added)
            for key in ("default", "tool_use")
            if key in sources
        }
        if options.tokenizer and not templates["default"].ends_turns:
            note(
                Caution(
                    f"The chat template puts none of the special tokens of {options.tokenizer} after the "
                    "assistant's last turn, so the model may not learn to stop there. If it should, give "
                    "--chat-template one that prints {{ eos_token }}."
                )
            )
        return templates


def tuning_recipe(options: TableOptions) -> list[Any]:
    """What decides the samples, besides the columns and the tokenizer's own file."""
    if not (options.tuning_columns or options.causal):
        return []
    settings = {} if options.tokenizer is None else read_tokenizer(options.tokenizer, options.end_token).settings
    telling = {key: value for key, value in settings.items() if re.search("_token|legacy|prefix|class", key)}
    try:
        sources = {} if options.causal else _template_sources(options)
    except SettingsError:  # Plain texts need none, and for others the conversion says what is wrong.
        sources = {}
    facts = [telling, sources, options.template_args, options.template_date or _TODAY, options.pack, options.causal]
    return [hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()]


def _template_sources(options: TableOptions) -> dict[str, str]:
    if (given := options.chat_template) is None:
        return {} if options.tokenizer is None else chat_templates(options.tokenizer)
    path = Path(given).expanduser()
    if "{" in given and not path.is_file():
        raise SettingsError("--chat-template takes the name of a file. Save the template in one, such as chat.jinja.")
    if not path.is_file() and path.suffix not in (".jinja", ".j2", ".jinja2", ".txt", ".json"):
        return chat_templates(given)
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        saved = json.loads(text)["chat_template"] if path.suffix == ".json" else text
        return {"default": saved} if isinstance(saved, str) else {each["name"]: each["template"] for each in saved}
    except (OSError, ValueError, TypeError) as error:
        raise SettingsError(f"Cannot read the chat template {given}: {error}.") from None
    except KeyError as error:
        raise SettingsError(f"{given} has no {error}. Give --chat-template a Jinja file.") from None


def _check_shared_prompt(table: Table, sample: list[list[Any]], columns: TuningColumns) -> None:
    """With no column of prompts, each text must hold its own."""
    if columns.prompt:
        return
    pairs = zip(*(sample[table.position(name)] for name in columns.answers), strict=True)
    shared = [len(shared_start(pair)) >= _LEAST_PROMPT for pair in pairs if all(type(cell) is str for cell in pair)]
    if sum(shared) < 0.9 * len(shared):
        raise SettingsError(
            f"In {table.path}, {listed(columns.answers)} do not begin with the same prompt. "
            f"Name its column with --prompt: {listed(table.columns)}."
        )


def _warn_of_verdicts(table: Table, sample: list[list[Any]], unused: Sequence[str], note: Note) -> None:
    """Data for KTO has good and bad completions, told apart by a label."""
    for name in (name for name in unused if loose(name) == "label"):
        verdicts = {str(cell).lower() for cell in sample[table.position(name)]}
        if verdicts <= {"true", "false", "0", "1"} and verdicts & {"false", "0"}:
            note(
                Caution(
                    f"Every completion is learnt, also where {name!r} is false. If that marks bad answers, remove "
                    "those rows from the file."
                )
            )


def _start_together(chosen: Marked, rejected: Marked) -> None:
    """Where the prompt's last token merges with one answer, it counts for both, so that both follow the same tokens."""
    starts = [int(side.learnt.argmax()) for side in (chosen, rejected)]
    for side, start in zip((chosen, rejected), starts, strict=True):
        if np.array_equal(chosen.ids[: min(starts)], rejected.ids[: min(starts)]) and start - min(starts) == 1:
            side.learnt[start - 1] = True


def _are_alike(sides: Sequence[Marked]) -> bool:
    return len(sides) == 2 and np.array_equal(sides[0].ids, sides[1].ids)


def _fields(sides: Sequence[Marked]) -> dict[str, NDArray[Any]]:
    if len(sides) == 1:
        ids, learnt = sides[0]
        return {"input_ids": ids, "labels": np.where(learnt, ids.astype(np.int32), np.int32(IGNORED_LABEL))}
    return {
        name: values
        for prefix, (ids, learnt) in zip(SIDES, sides, strict=True)
        for name, values in ((f"{prefix}input_ids", ids), (f"{prefix}completion_mask", learnt.astype(np.uint8)))
    }
