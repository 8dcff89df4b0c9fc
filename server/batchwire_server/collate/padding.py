"""Collation that pads each batch to its own longest sample."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import torch

from batchwire.errors import SettingsError
from batchwire.wire.codec.arrays import Array
from batchwire_server.collate import columns
from batchwire_server.collate.conventions import COMPANION_ENDINGS, COMPANIONS, companion, is_token_ids

# A key of dict samples, or a position in tuple samples.
Field = str | int
FieldChoice = bool | Collection[Field] | Mapping[Any, str]


def pad_collate(batch: Sequence[Any], pad_value: int = 0) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Turns `(tokens, label)` pairs into `(input_ids, attention_mask, labels)`, all int64 and padded on the right."""
    try:
        if not isinstance(batch[0], tuple | list):
            raise TypeError(f"found {type(batch[0]).__name__} samples")
        rows, targets = zip(*batch, strict=True)
        lengths = list(map(len, rows))
        flat, labels = columns.join(rows), columns.stack(targets)
        if flat.ndim != 1 or (flat.dtype.kind != "i" and flat.size):
            raise TypeError(f"found {flat.ndim}-dimensional tokens of {flat.dtype}")
        if labels.ndim != 1 or labels.dtype.kind not in "ib":
            raise TypeError(f"found labels of shape {labels.shape[1:]} and type {labels.dtype}")
        mask = columns.real_positions(np.array(lengths), max(lengths), False)
        input_ids = columns.scatter(flat.astype(np.int64, copy=False), mask, pad_value)
    except (TypeError, ValueError, IndexError) as error:
        raise SettingsError(
            f"pad_collate takes (tokens, label) pairs of integers: {error}. For other samples use PadCollate."
        ) from error
    return (
        torch.from_numpy(input_ids),
        torch.from_numpy(mask.astype(np.int64)),
        torch.from_numpy(labels.astype(np.int64, copy=False)),
    )


class PadCollate:
    """A collate function for tuple or dict samples. It pads sequences, stacks numbers and lists strings.

    A field is named by its key, or by its position in a tuple. Dicts give a dict. Tuples give a tuple, with each
    mask right after its field and the lengths at the end. A bare sequence counts as a tuple of one field.

    Args:
        pad_value: One value, or one per field (0 for the rest). Unless they are named here, `labels` are padded
            with -100, and masks, `token_type_ids` and `position_ids` with 0.
        side: Where the padding goes.
        multiple: Rounds each padded length up to a multiple of this.
        max_length: Cuts the end off longer sequences. It must be a multiple of `multiple`.
        masks: The fields that get a mask, or a dict from field to the mask's key. `True` means the main fields:
            those ending in `input_ids`, else a dict's sequences, else a tuple's first sequence. A mask that the
            samples already hold under that key is padded instead.
        mask_dtype: The type of those masks. By default new ones are int64.
        lengths: The fields whose lengths are returned, after truncation. Takes the same forms as `masks`.
        stack: Fields of a fixed shape, such as multi-label targets or images, which are never padded or cut.
        keep: Fields returned as plain lists of what the samples held.
    """

    def __init__(
        self,
        *,
        pad_value: float | Mapping[Any, float] = 0,
        side: Literal["left", "right"] = "right",
        multiple: int = 1,
        max_length: int | None = None,
        masks: FieldChoice = True,
        mask_dtype: torch.dtype | None = None,
        lengths: FieldChoice = False,
        stack: Collection[Field] = (),
        keep: Collection[Field] = (),
    ) -> None:
        for value in pad_value.values() if isinstance(pad_value, Mapping) else [pad_value]:
            if not isinstance(value, Real):
                raise SettingsError(f"pad_value must be a number, or a dict of numbers by field, not {value!r}.")
        if side not in ("left", "right"):
            raise SettingsError(f'side must be "left" or "right", not {side!r}.')
        if mask_dtype is not None and not isinstance(mask_dtype, torch.dtype):
            raise SettingsError(f"mask_dtype must be a torch type such as torch.bool, not {mask_dtype!r}.")
        self.pad_value = dict(pad_value) if isinstance(pad_value, Mapping) else pad_value
        self.side = side
        self.multiple = _positive("multiple", multiple)
        self.max_length = None if max_length is None else _positive("max_length", max_length)
        if self.max_length is not None and self.max_length % self.multiple:
            raise SettingsError(
                f"max_length={max_length} is not a multiple of {multiple}, so rounding up would pass it. "
                f"Use max_length={self.max_length + -self.max_length % self.multiple}, or another multiple."
            )
        self.masks = _choice("masks", masks)
        self.mask_dtype = mask_dtype
        self.lengths = _choice("lengths", lengths)
        self.stack = frozenset(_fields("stack", stack))
        self.keep = frozenset(_fields("keep", keep))
        self._named: set[Field] = set(self.stack | self.keep)
        for option in (self.pad_value, self.masks, self.lengths):
            if isinstance(option, dict):
                self._named.update(option)

    def __call__(self, batch: Sequence[Any]) -> Any:
        if len(batch) == 0:
            raise SettingsError("PadCollate needs at least one sample.")
        first = batch[0]
        if isinstance(first, Mapping):
            self._check_names(first)
            return self._collate_dicts(batch)
        if _is_bare(batch):
            batch = [(sample,) for sample in batch]
        sizes = {len(sample) for sample in batch}
        if len(sizes) > 1:
            raise SettingsError(f"Samples must have the same fields, but this batch has tuples of {sorted(sizes)}.")
        self._check_names(dict(enumerate(batch[0])))
        return self._collate_tuples(batch)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self.side, self.multiple, self.max_length))

    def __repr__(self) -> str:
        defaults = vars(PadCollate())
        changed = [name for name in defaults if name != "_named" and getattr(self, name) != defaults[name]]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def _collate_dicts(self, batch: Sequence[Any]) -> dict[Any, Any]:
        keys = batch[0].keys()
        for sample in batch:
            if not isinstance(sample, Mapping) or sample.keys() != keys:
                found = list(sample) if isinstance(sample, Mapping) else f"is a {type(sample).__name__}"
                raise SettingsError(f"Samples must have the same fields, but one has {list(keys)} and another {found}.")
        fields, real = self._collate_fields({key: [sample[key] for sample in batch] for key in keys})
        main = [key for key in real if is_token_ids(key)]
        main = main or [key for key in real if not str(key).endswith(COMPANION_ENDINGS)]
        masks, lengths = _chosen(self.masks, main, fields, real), _chosen(self.lengths, main, fields, real)
        result = {}
        for key, value in fields.items():
            result[key] = value
            if key in masks and (name := masks[key] or _derived_name(key, "attention_mask", "mask")) not in fields:
                result[name] = self._new_mask(real[key])
        for key in masks:
            name = masks[key] or _derived_name(key, "attention_mask", "mask")
            if name in fields:
                result[name] = self._own_mask(name, fields[name], key, real)
        for key, chosen_name in lengths.items():
            result[chosen_name or _derived_name(key, "lengths", "lengths")] = torch.from_numpy(real[key].sum(1))
        return result

    def _collate_tuples(self, batch: Sequence[Any]) -> tuple[Any, ...]:
        fields, real = self._collate_fields(dict(enumerate(zip(*batch, strict=True))))
        main = list(real)[:1]
        masks, lengths = _chosen(self.masks, main, fields, real), _chosen(self.lengths, main, fields, real)
        result = []
        for position, value in fields.items():
            result.append(value)
            if position in masks:
                result.append(self._new_mask(real[position]))
        return (*result, *(torch.from_numpy(real[position].sum(1)) for position in lengths))

    def _collate_fields(self, fields: Mapping[Any, Sequence[Any]]) -> tuple[dict[Any, Any], dict[Any, Array]]:
        """Each field's value in the batch, and for the padded ones, which positions are real."""
        collated: dict[Any, Any] = {}
        real = {}
        for field, values in fields.items():
            first = values[0]
            if field in self.keep or _is_text(values):
                collated[field] = list(values)
                continue
            if isinstance(first, Mapping):
                collated[field] = self._collate_dicts(values)
                continue
            try:
                if field in self.stack or not _is_sequence(first):
                    array = columns.stack(values)
                else:
                    array, real[field] = self._pad(field, values)
            except (TypeError, ValueError) as error:
                raise SettingsError(
                    f"Field {field!r} cannot be made into one tensor: {error}. "
                    f"Make the samples agree, or pass keep=[{field!r}] to get it as a list."
                ) from error
            collated[field] = tensor = torch.from_numpy(array)
            if isinstance(first, torch.Tensor) and first.dtype in columns.TORCH_ONLY:
                collated[field] = tensor.to(first.dtype)
        return collated, real

    def _pad(self, field: Field, rows: Sequence[Any]) -> tuple[Array, Array]:
        lengths = list(map(len, rows))
        width = max(lengths)
        if self.max_length is not None and width > self.max_length:
            width = self.max_length
            rows = [row[:width] for row in rows]
            lengths = list(map(len, rows))
        mask = columns.real_positions(np.array(lengths), width + -width % self.multiple, self.side == "left")
        return columns.scatter(columns.join(rows), mask, self.pad_value_of(field)), mask

    def pad_value_of(self, field: Field) -> float:
        if isinstance(self.pad_value, dict) and field in self.pad_value:
            return self.pad_value[field]
        if isinstance(field, str) and field.endswith(COMPANION_ENDINGS):  # A tokenizer's pad id would be wrong here.
            return next(value for ending, value in COMPANIONS.items() if field.endswith(ending))
        if isinstance(self.pad_value, dict) or (isinstance(self.masks, dict) and field in self.masks.values()):
            return 0
        return self.pad_value

    def _new_mask(self, real: Array) -> torch.Tensor:
        if self.mask_dtype is None:
            return torch.from_numpy(real.astype(np.int64))
        return torch.from_numpy(real).to(self.mask_dtype)

    def _own_mask(self, name: str, mask: Any, field: Field, real: Mapping[Any, Array]) -> Any:
        if name not in real or not np.array_equal(real[name], real[field]):
            raise SettingsError(
                f"Field {name!r} is the mask of {field!r}, but their lengths differ in a sample. "
                "Make them match, or pass masks=False."
            )
        return mask if self.mask_dtype is None else mask.to(self.mask_dtype)

    def _check_names(self, sample: Mapping[Any, Any]) -> None:
        """A misspelt field would otherwise get the default treatment in silence."""
        if self._named <= sample.keys():
            return
        known = list(dict.fromkeys(_all_keys(sample)))
        if unknown := self._named.difference(known):
            raise SettingsError(
                f"PadCollate was given the fields {sorted(unknown, key=str)}, but the samples have {known}. "
                "Name a field by its key, or by its position in a tuple."
            )


def _positive(option: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise SettingsError(f"{option} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def _fields(option: str, fields: Any) -> list[Field]:
    if isinstance(fields, str) or not isinstance(fields, Collection):
        raise SettingsError(f"{option} takes a list of fields, such as {option}=[{fields!r}].")
    return list(fields)


def _choice(option: str, choice: FieldChoice) -> Literal[True] | dict[Field, str | None]:
    if isinstance(choice, bool):
        return True if choice else {}
    return dict(choice) if isinstance(choice, Mapping) else dict.fromkeys(_fields(option, choice))


def _chosen(
    choice: Literal[True] | dict[Field, str | None], main: list[Any], fields: Mapping[Any, Any], padded: Collection[Any]
) -> dict[Any, str | None]:
    """The padded fields at this depth that an option covers, each with the output key that the user chose."""
    if choice is True:
        return dict.fromkeys(main)
    for field in choice:
        if field in fields and field not in padded:
            raise SettingsError(f"Field {field!r} is not a padded sequence. Take it out of masks and lengths.")
    return {field: name for field, name in choice.items() if field in padded}


def _derived_name(field: Field, for_input_ids: str, suffix: str) -> str:
    return companion(str(field), for_input_ids) if is_token_ids(field) else f"{field}_{suffix}"


def _all_keys(sample: Mapping[Any, Any]) -> Iterator[Any]:
    for key, value in sample.items():
        yield key
        if isinstance(value, Mapping):
            yield from _all_keys(value)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _is_text(values: Sequence[Any]) -> bool:
    """Whether a field holds strings, lists of strings or only `None`, by its first value that tells."""
    for value in values:
        if isinstance(value, list | tuple):
            if value:
                return isinstance(value[0], str | bytes)
        elif value is not None:
            return isinstance(value, str | bytes)
    return values[0] is None


def _is_bare(batch: Sequence[Any]) -> bool:
    """Whether each sample is one sequence. A list that mixes sequences with other things holds fields instead."""
    first = batch[0]
    if not isinstance(first, list):
        return not isinstance(first, tuple)
    return all(isinstance(item, Real) for item in first) or all(isinstance(item, list) for item in first)
