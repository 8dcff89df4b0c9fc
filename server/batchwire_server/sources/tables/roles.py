"""The role of each column: what the options say, completed from the top of the file where that is plain."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.collate.conventions import LABEL_COLUMNS, TEXT_COLUMNS
from batchwire_server.sources.files import Caution, Note
from batchwire_server.sources.tables.options import TableOptions
from batchwire_server.sources.tables.table import BadRow, Table, listed, loose
from batchwire_server.sources.tables.tuning.columns import check_tuning, refusal, spelt, tuning_advice
from batchwire_server.sources.tables.tuning.task import TuningTask
from batchwire_server.sources.tables.values import as_list, is_missing, is_number, looks_like_list, whole_number
from batchwire_server.transforms.documents import LOSS_MASKS

_MAX_FLOAT_CLASS = 20
_ROW_ID = re.compile(r"(.*_)?(id|idx|index|uid|uuid)|unnamed.*")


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

    @property
    def numeric(self) -> list[str]:
        return self.features + ([] if self.has_classes else self.label)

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
            flag and (any(options.label) or options.features),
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
    return [*options.text, *filter(None, [options.tokens]), *options.features, *options.label, *options.tuning_columns]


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
    features: list[str] = []
    for pattern in options.features:
        is_pattern = set(pattern) & set("*?") and pattern not in table.columns
        others = [name for name in table.columns if name not in {*text, *label, tokens, *features}]
        matches = [name for name in others if is_pattern and fnmatchcase(loose(name), loose(pattern))]
        features += matches or [find(pattern)]

    def unused(*, in_folders: bool = False) -> dict[str, list[Any]]:
        used = {*(() if in_folders else table.partitions), *text, *label, *features, tokens}
        return {name: cells for name, cells in values.items() if name not in used and not _is_row_id(name, cells)}

    chosen = []
    wants_label = not options.label and not options.own_labels_flag
    if wants_label and (name := _only(unused(), lambda name, cells: bool(cells) and loose(name) in LABEL_COLUMNS)):
        label = [name]
    if wants_label and not label:
        label = [name for name in table.partitions if loose(name) in LABEL_COLUMNS][:1]
    if not (text or tokens or features or has_images):
        _check_not_for_tuning(table, unused(), wants_label and not label, note)
        text, tokens, features = _choose_inputs(table, unused(), bool(label))
        chosen += [f"{role} {listed(names, 5)}" for role, names in (("text", text), ("features", features)) if names]
        chosen += [f"tokens {tokens!r}"] if tokens else []
    rest = {name: cells for name, cells in unused().items() if cells}
    if wants_label and not label and len(rest) == 1:
        label = [name for name, cells in rest.items() if _has_few_values(cells)]
    if wants_label and label:
        chosen.append(f"label {label[0]!r}")
    if chosen:
        note(f"Chose {' and '.join(chosen)}, of the columns {listed(table.columns, 10)}.")
    if tokens is not None and _mostly(values[tokens], _is_word_list):
        note(f"{tokens!r} holds words rather than ids, so it is tokenized as text.")
        text, tokens = [tokens], None
    mask = None if tokens is None else _only(unused(), lambda name, _: loose(name) == "attention_mask")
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

    word_lists = [name for name in text if _mostly(values[name], _is_word_list)]
    kind: str | None = options.label_kind
    if label and kind is None:
        sequence = tokens if tokens is not None else text[0] if len(text) == 1 and word_lists else None
        kind = _label_kind([values[name] for name in label], None if sequence is None else values[sequence])
        if kind != "class" or _mostly(values[label[0]], is_number):
            note(f"Chose --label-kind {kind} for {listed(label, 5)}.")
    if kind == "token" and not text and tokens is None:
        raise SettingsError("--label-kind token needs --text or --tokens.")
    combine: str | None = options.combine if len(text) > 1 else "join"
    if combine is None:
        combine = "join" if options.own_labels_flag else "pair" if label and len(text) == 2 else "separate"
        note(f"Chose --combine {combine} for {listed(text)}.")
    whole = options.label_kind is None and kind == "class" and _mostly(values[label[0]], _is_whole)
    is_causal = options.own_labels_flag == "--causal"
    return ColumnRoles(text, combine, word_lists, tokens, mask, features, label, kind, whole, is_causal)


def _check_not_for_tuning(table: Table, columns: dict[str, list[Any]], wants_label: bool, note: Note) -> None:
    """One column of such a table, served alone, would be a prompt with no answer or the like."""
    filled = {name: cells for name, cells in columns.items() if cells}
    if (flags := tuning_advice(filled)) is None:
        return
    if any(loose(name) in TEXT_COLUMNS and name not in flags.values() for name in filled):
        note(Caution(f"Only one column of text is served. To learn the answers in the others, set {spelt(flags)}."))
    # Questions whose answers are yes or no are texts with their labels.
    elif not (wants_label and len(filled) == 2 and _has_few_values(filled.get(flags.get("completion", ""), [None]))):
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


def _choose_inputs(
    table: Table, columns: dict[str, list[Any]], has_label: bool
) -> tuple[list[str], str | None, list[str]]:
    filled = {name: cells for name, cells in columns.items() if cells} or columns
    ids = {name: cells for name, cells in filled.items() if _mostly(cells, _is_id_list)}
    texts = {name: cells for name, cells in filled.items() if _mostly(cells, _is_text) and name not in ids}
    if name := _only(ids | texts, lambda name, _: loose(name) in TEXT_COLUMNS):
        return ([], name, []) if name in ids else ([name], None, [])
    if len(texts) > 1:
        texts = {name: cells for name, cells in texts.items() if not _has_few_values(cells)}
    # Beside several columns of numbers, a single one of strings may be a name rather than the input.
    if len(ids) + len(texts) == 1 and not (has_label and len(filled) > 2):
        return list(texts), next(iter(ids), None), []
    if has_label and filled and all(_mostly(cells, is_number) for cells in filled.values()):
        return [], None, list(filled)
    raise SettingsError(
        f"Say which columns of {table.path} to serve, with --text, --tokens or --features, and --label. "
        f"Its columns are {listed(table.columns)}."
    )


def _label_kind(columns: list[list[Any]], sequences: list[Any] | None) -> str:
    if len(columns) > 1:
        return "multi" if all(whole_number(cell) in (0, 1) for cells in columns for cell in cells) else "float"
    cells = columns[0]
    if _mostly(cells, looks_like_list):
        lists = [_items(cell) for cell in cells]
        if sequences is not None:
            # Missing cells shift one column against the other, so the lengths are compared as two collections.
            ours, theirs = sorted(map(len, lists)), sorted(len(_items(cell)) for cell in sequences)
            if sum(a == b for a, b in zip(ours, theirs, strict=False)) > len(ours) / 2:
                return "token"
        items = [item for each in lists for item in each]
        if not _mostly(items, is_number):
            return "multi"
        wholes = set(map(whole_number, items))
        is_multi_hot = wholes <= {0, 1} and len(set(map(len, lists))) == 1 and len(lists[0]) > 1
        return "float" if None in wholes or is_multi_hot else "multi"
    if not _mostly(cells, is_number):
        return "class"
    numbers = [cell for cell in cells if is_number(cell)]
    marked = [cell for cell in numbers if isinstance(cell, float) or re.search("[.,]", str(cell))]
    wholes = {whole_number(cell) for cell in marked if cell == cell}
    # pandas saves classes as 0.0 and 1.0 once a column has had a gap, while 250.0 is a measurement.
    is_measure = len(marked) == len(numbers) and any(whole and abs(whole) > _MAX_FLOAT_CLASS for whole in wholes)
    return "float" if None in wholes or is_measure else "class"


def _only(columns: dict[str, list[Any]], test: Callable[[str, list[Any]], bool]) -> str | None:
    names = [name for name, cells in columns.items() if test(name, cells)]
    return names[0] if len(names) == 1 else None


def _mostly(cells: list[Any], test: Callable[[Any], bool]) -> bool:
    """By a majority, so that one bad cell is reported as a fault and does not change what its column is."""
    return sum(map(test, cells)) > len(cells) / 2


def _items(cell: Any) -> list[Any]:
    try:
        return as_list(cell)
    except BadRow:
        return []


def _is_whole(cell: Any) -> bool:
    return whole_number(cell) is not None


def _is_text(cell: Any) -> bool:
    return (isinstance(cell, str | bytes) and not is_number(cell)) or _is_word_list(cell)


def _is_word_list(cell: Any) -> bool:
    if isinstance(cell, str) and not (re.match(r"""\s*\[\s*['"]""", cell) and looks_like_list(cell)):
        return False
    return isinstance(cell, str | list) and any(isinstance(w, str | bytes) and not is_number(w) for w in _items(cell))


def _is_id_list(cell: Any) -> bool:
    return looks_like_list(cell) and all(whole_number(item) is not None for item in _items(cell)[:8])


def _has_few_values(cells: list[Any]) -> bool:
    if not all(isinstance(cell, int) or (isinstance(cell, str) and len(cell) < 64) for cell in cells):
        return False
    return len(set(cells)) <= (len(cells) - 1 if len(cells) < 20 else len(cells) / 2)


def _is_row_id(name: str, cells: list[Any]) -> bool:
    if _ROW_ID.fullmatch(loose(name)):
        return not _has_few_values(cells)
    return name == "0" and len(cells) > 2 and [whole_number(cell) for cell in cells] == list(range(len(cells)))
