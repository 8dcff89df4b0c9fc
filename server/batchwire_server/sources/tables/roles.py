"""The role of each column: what the options say, completed from the top of the file where that is plain."""

from dataclasses import dataclass, field
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import LABEL_COLUMNS, TEXT_COLUMNS
from batchwire_server.sources.files import Caution, Note
from batchwire_server.sources.tables.columns.bookkeeping import is_no_feature, is_row_id
from batchwire_server.sources.tables.columns.coding import (
    Coding,
    given_categories,
    given_fills,
    medians_of_gaps,
    usual_units,
)
from batchwire_server.sources.tables.columns.inputs import Inputs
from batchwire_server.sources.tables.columns.kinds import (
    has_few_values,
    is_text,
    is_whole,
    is_word_list,
    label_kind,
    mostly,
    only,
)
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.table import Table, listed, loose
from batchwire_server.sources.tables.tuning.columns import check_tuning, refusal, spelt, tuning_advice
from batchwire_server.sources.tables.tuning.task import TuningTask
from batchwire_server.sources.tables.values import is_missing, is_number
from batchwire_server.transforms.documents import LOSS_MASKS


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that become each field.

    They are held by their names in the first file, and looked up again in each shard.
    """

    text: list[str]
    combine: str  # "pair", "separate" or "join". One column is a join of one.
    word_lists: list[str]  # The text columns that hold a list of words.
    tokens: str | None
    mask: str | None  # Marks the padding that was saved with the tokens.
    features: list[str]
    label: list[str]
    label_kind: str | None
    whole_labels: bool  # Classes were inferred from whole numbers.
    is_causal: bool = False  # The tokens are their own labels.
    tuning: TuningTask | None = None  # With it, no column has any of the roles above.
    coding: Coding = field(default_factory=Coding)
    ids: list[str] = field(default_factory=list)  # The columns that are no features, being bookkeeping.

    @property
    def numeric(self) -> list[str]:
        numbers = [name for name in self.features if name not in self.coding.categories]
        return numbers + ([] if self.has_classes else self.label)

    @property
    def optional(self) -> list[str]:
        """The columns that a file may lack."""
        return [] if self.tuning is None else self.tuning.optional

    @property
    def has_text(self) -> bool:
        return bool(self.text) or self.tuning is not None

    @property
    def has_classes(self) -> bool:
        return len(self.label) == 1 and self.label_kind != "float"

    @property
    def columns(self) -> list[str]:
        if self.tuning is not None:
            return self.tuning.columns
        return [*self.text, *filter(None, [self.tokens, self.mask]), *self.features, *self.label]


def check_options(options: TableOptions) -> None:
    """Refuses options that contradict each other, before any file is read."""
    check_tuning(options)
    flag = options.own_labels_flag
    problems = [
        (options.text and options.tokens, "Give --text or --tokens, not both."),
        (options.combine == "pair" and len(options.text) != 2, "--combine pair needs exactly two --text columns."),
        (
            flag and (any(options.label) or options.features or options.categories),
            f"{flag} makes its own labels from the tokens, so it takes no --label or --features.",
        ),
        (
            flag and options.combine not in (None, "join"),
            f"{flag} needs one document a row: use --combine join.",
        ),
        (
            options.label_kind in ("class", "token") and len(options.label) > 1,
            f"--label-kind {options.label_kind} takes one --label column.",
        ),
        (options.label_kind == "token" and len(options.text) > 1, "--label-kind token takes one --text column."),
    ]
    for found, message in problems:
        if found:
            raise SettingsError(message)


def named_columns(options: TableOptions) -> list[str]:
    inputs = [*options.text, *filter(None, [options.tokens]), *options.features]
    categories = [setting.partition("=")[0] for setting in options.categories]
    return [*inputs, *categories, *options.label, *options.tuning_columns]


def assign_roles(
    table: Table, sample: list[list[Any]], options: TableOptions, note: Note, *, has_images: bool = False
) -> ColumnRoles:
    if options.tuning_columns:
        task = TuningTask(table, sample, options, note)
        return ColumnRoles([], "join", [], None, None, [], [], None, False, tuning=task)
    values = {
        name: [cell for cell in column if not is_missing(cell)]
        for name, column in zip(table.columns, sample, strict=True)
    }

    values |= {name: list(found) * 2 for name, found in table.partitions.items()}  # Each stands for many rows.
    if table.usual_text and not has_images:
        options = _with_usual_columns(table, options, note)

    def find(name: str) -> str:
        at = table.position(name)
        if table.columns.count(table.columns[at]) == 1:
            return table.columns[at]
        values[str(at)] = [cell for cell in sample[at] if not is_missing(cell)]
        return str(at)

    text, label = [find(name) for name in options.text], [find(name) for name in options.label if name]
    tokens = None if options.tokens is None else find(options.tokens)
    categories, rows = given_categories(table, options, find), max(map(len, sample), default=0)
    inputs = Inputs(table, values, rows, list(categories), options, note)
    wants_label = not options.label and not options.own_labels_flag
    named_label = (
        only(values, lambda name, cells: bool(cells) and loose(name) in LABEL_COLUMNS) if wants_label else None
    )
    features: list[str] = []
    for pattern in options.features:
        is_pattern = set(pattern) & set("*?") and pattern not in table.columns
        others = [name for name in table.columns if name not in {*text, *label, tokens, *features, *table.partitions}]
        if pattern == "*":
            others = [name for name in others if name != named_label]
        features += (inputs.matching(pattern, others) if is_pattern else []) or [find(pattern)]
    if text or tokens or features or has_images:
        features += [name for name in categories if name not in features]

    def unused(*, in_folders: bool = False) -> dict[str, list[Any]]:
        used = {*(() if in_folders else table.partitions), *text, *label, *features, tokens}
        return {
            name: cells
            for name, cells in values.items()
            if name not in used and (name in categories or not is_row_id(table, name, cells))
        }

    chosen = []
    if wants_label and (name := only(unused(), lambda name, cells: bool(cells) and loose(name) in LABEL_COLUMNS)):
        label = [name]
    folders = [name for name in table.partitions if loose(name) in LABEL_COLUMNS and wants_label and not label]
    label = label or folders[:1]
    if not (text or tokens or features or has_images):
        is_labelled = bool(label or options.label)
        _check_not_for_tuning(table, unused(), wants_label and not label, is_labelled, note)
        text, tokens, features = inputs.choose(unused(), label)
        features += [name for name in categories if name not in features]
        chosen += [f"{role} {listed(names, 5)}" for role, names in (("text", text), ("features", features)) if names]
        chosen += [f"tokens {tokens!r}"] if tokens else []
    rest = {name: cells for name, cells in unused().items() if cells}
    # Folders such as category=books may only sort files that have labels of their own.
    is_open = not label or (bool(folders) and not features and not loose(folders[0]).startswith("label"))
    if wants_label and is_open and len(rest) == 1 and rest.keys().isdisjoint(table.outer_columns):
        own = [name for name, cells in rest.items() if has_few_values(cells) and not is_no_feature(table, name, cells)]
        if own and label:
            note(Caution(f"The label is {own[0]!r}. For the folders' {label[0]!r}, set --label {label[0]}."))
        label = own or label
    if wants_label and label:
        chosen.append(f"label {label[0]!r}")
    if chosen:
        note(f"Chose {' and '.join(chosen)}, of the columns {listed(table.columns, 10)}.")
    if tokens is not None and mostly(values[tokens], is_word_list):
        note(f"{tokens!r} holds words rather than ids, so it is tokenized as text.")
        text, tokens = [tokens], None
    mask = None if tokens is None else only(unused(), lambda name, _: loose(name) == "attention_mask")
    if mask:
        note(f"Tokens where {mask!r} is 0 are left out, since each batch is padded anew.")
    if (
        options.own_labels_flag
        and tokens is not None
        and (masks := [name for name, cells in unused().items() if _masks(name, cells)])
    ):
        raise SettingsError(
            f"{options.own_labels_flag} reads only {tokens!r}, and would train on the tokens that {listed(masks)} "
            "leaves out of the loss. Serve packed(dataset, row_length) from Python, which honours the mask, or remove "
            "that column."
        )
    if wants_label and not label and (others := [name for name in unused(in_folders=True) if name != mask]):
        note(f"No labels are served. To serve one of {listed(others, 10)}, set --label.")
    if not label and (options.label_kind or options.labels_from):
        raise SettingsError(f"Name the label column of {table.path} with --label: {listed(table.columns)}.")
    if not text and tokens is None and (options.own_labels_flag or options.tokenizer or options.max_length):
        flags = f"--tokenizer, --max-length and {options.own_labels_flag or '--pack'}"
        raise SettingsError(f"{flags} need --text or --tokens: {listed(table.columns)}.")

    inputs.check_features(features)

    word_lists = [name for name in text if mostly(values[name], is_word_list)]
    kind: str | None = options.label_kind
    if label and kind is None:
        sequence = tokens if tokens is not None else text[0] if len(text) == 1 and word_lists else None
        kind = label_kind([values[name] for name in label], None if sequence is None else values[sequence])
        if kind != "class" or mostly(values[label[0]], is_number):
            note(f"Chose --label-kind {kind} for {listed(label, 5)}.")
    if kind == "token" and not text and tokens is None:
        raise SettingsError("--label-kind token needs --text or --tokens.")
    combine: str | None = options.combine if len(text) > 1 else "join"
    if combine is None:
        combine = "join" if options.own_labels_flag else "pair" if label and len(text) == 2 else "separate"
        note(f"Chose --combine {combine} for {listed(text)}.")
    whole = options.label_kind is None and kind == "class" and mostly(values[label[0]], is_whole)
    is_causal = options.own_labels_flag == "--causal"
    numbers = {name: values[name] for name in features if name not in categories}
    fills = given_fills(options, list(numbers), find)
    units = usual_units(numbers | {name: values[name] for name in label if kind == "float"})
    gaps = medians_of_gaps(table, {name: numbers[name] for name in numbers if name not in fills}, rows, options.decimal)
    coding = Coding(categories, fills, units, gaps)
    ids = inputs.ids([*features, *text, *label])
    return ColumnRoles(
        text, combine, word_lists, tokens, mask, features, label, kind, whole, is_causal, coding=coding, ids=ids
    )


def _check_not_for_tuning(
    table: Table, columns: dict[str, list[Any]], wants_label: bool, is_labelled: bool, note: Note
) -> None:
    """One column of such a table, served alone, would be a prompt with no answer or the like."""
    filled = {name: cells for name, cells in columns.items() if cells}
    if (flags := tuning_advice(filled)) is None:
        return
    # Questions with a label and a few stock answers are texts to classify.
    varied = [name for name, cells in filled.items() if mostly(cells, is_text) and not has_few_values(cells)]
    is_classified = is_labelled and "completion" in flags and varied == [flags["prompt"]]
    if is_classified or any(loose(name) in TEXT_COLUMNS and name not in flags.values() for name in filled):
        note(Caution(f"Only one column of text is served. To learn the answers in the others, set {spelt(flags)}."))
    # Questions whose answers are yes or no are texts with their labels.
    elif not (wants_label and len(filled) == 2 and has_few_values(filled.get(flags.get("completion", ""), [None]))):
        raise refusal(table, flags)


def _with_usual_columns(table: Table, options: TableOptions, note: Note) -> TableOptions:
    """The options, with the roles that the format itself gives to columns."""
    usual: dict[str, list[Any]] = {}
    if not (options.text or options.tokens or options.features):
        usual["text"] = [table.usual_text]
    if not options.label and not options.own_labels_flag and table.usual_labels:
        if len(table.usual_labels) > 1:
            choices = " or ".join(f"--label {name}" for name in table.usual_labels)
            raise SettingsError(f"{table.path} has several columns of tags, counted from 0. Set {choices}.")
        usual["label"] = list(table.usual_labels)
    if usual:
        chosen = " and ".join(f"{role} {listed(names)}" for role, names in usual.items())
        note(f"Chose {chosen}, of the columns {listed(table.columns, 10)}.")
    return options.model_copy(update=usual)


def _masks(name: str, cells: list[Any]) -> bool:
    return loose(name) in LOSS_MASKS or (loose(name) in LABEL_COLUMNS and any("-100" in str(cell) for cell in cells))
