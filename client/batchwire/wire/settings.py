"""The settings that choose batches, and the cursor that says how far a trainer has come.

A field that is added to any of these defaults to `None`. It is then left out of requests and checkpoints until it is
used, so earlier servers and earlier checkpoints keep working.
"""

import base64
import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SettingsError

MAX_COUNT = 2**53  # Steps, draws and epochs stay exact in any language's JSON.
MAX_WORLD_SIZE = 65_536


def _setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"description": description})


def check_int(name: str, value: object, low: int, high: int = MAX_COUNT, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not isinstance(value, int) or isinstance(value, bool) or not low <= value <= high:
        bounds = f"of at least {low}" if high == MAX_COUNT else f"from {low} to {high}"
        if isinstance(value, int) and value > high:
            bounds = f"from {low} to {high}"
        raise SettingsError(f"{name} must be an integer {bounds}, not {value!r}.")


def _check_bool(name: str, value: object, *, optional: bool = False) -> None:
    if not isinstance(value, bool) and not (optional and value is None):
        raise SettingsError(f"{name} must be True or False, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class SamplerSpec:
    """One of torch's own samplers, or indices to take in order, as data."""

    kind: Literal["sequential", "random", "subset", "weighted"]
    size: int | None = _setting(None, "sequential, random: draw from range(size). Default: the whole dataset.")
    num_samples: int | None = _setting(None, "random, weighted: draws per epoch. Default: one per sample.")
    replacement: bool = False
    indices: list[int] | str | None = _setting(None, "subset: a list, or base64 of little-endian int64.")
    weights: list[float] | str | None = _setting(None, "weighted: a list, or base64 of little-endian float64.")
    # Keys of their own, which a server that does not know them refuses. It would ignore `indices` here.
    index_list: list[int] | str | None = _setting(None, "sequential: take these samples. Written as `indices` is.")
    index_range: tuple[int, int, int] | None = _setting(None, "sequential: take range(start, stop, step).")

    def __post_init__(self) -> None:
        check_int("The sampler's size", self.size, 0, optional=True)
        check_int("num_samples", self.num_samples, 1, optional=True)
        for number in self.index_range or ():
            check_int("Each number of the sampler's range", number, -MAX_COUNT)
        if self.index_range is not None and not self.index_range[2]:
            raise SettingsError("The step of index_range cannot be 0.")
        if self.lists_indices and (
            self.kind != "sequential" or (self.size, self.index_list, self.index_range).count(None) < 2
        ):
            raise SettingsError('index_list and index_range need kind="sequential", and exclude each other and size.')

    @property
    def lists_indices(self) -> bool:
        return self.index_list is not None or self.index_range is not None


def pack_numbers(values: Any, dtype: str) -> str:
    return base64.b64encode(np.ascontiguousarray(values, dtype=dtype).data).decode()


def unpack_numbers(name: str, values: list[int] | list[float] | str | None, dtype: str) -> NDArray[Any]:
    if values is None:
        raise SettingsError(f"This sampler needs {name}.")
    try:
        if isinstance(values, str):
            return np.frombuffer(base64.b64decode(values, validate=True), dtype=dtype)
        return np.array(values, dtype=dtype)
    except (ValueError, OverflowError) as error:
        raise SettingsError(f"The sampler's {name} are not {np.dtype(dtype).name} values: {error}.") from None


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The settings that a trainer asks for. `None` stands for the served default."""

    batch_size: int | None = _setting(None, "Samples per batch on each rank.")
    shuffle: bool | None = _setting(None, "Shuffle anew each epoch.")
    sampler: SamplerSpec | str | None = _setting(None, '"balanced", one of the served names, or a torch sampler.')
    drop_last: bool | None = _setting(None, "Drop the final incomplete step.")
    seed: int | None = _setting(None, "Seeds the order and all random augmentation.")
    bucket: bool = _setting(False, "Batch samples of similar length together.")
    max_tokens: int | None = _setting(None, "The most padded tokens (rows x longest) in one batch.")
    rank: int = _setting(0, "This trainer's place among the ranks.")
    world_size: int = _setting(1, "The number of ranks that share each epoch.")
    even_batches: bool = _setting(True, "Repeat samples where nothing else gives all ranks the same steps.")

    def __post_init__(self) -> None:
        check_int("batch_size", self.batch_size, 1, optional=True)
        check_int("max_tokens", self.max_tokens, 1, optional=True)
        check_int("seed", self.seed, -(2**63), 2**64 - 1, optional=True)
        check_int("world_size", self.world_size, 1, MAX_WORLD_SIZE)
        check_int(f"With world_size={self.world_size}, rank", self.rank, 0, self.world_size - 1)
        _check_bool("shuffle", self.shuffle, optional=True)
        _check_bool("drop_last", self.drop_last, optional=True)
        _check_bool("bucket", self.bucket)
        _check_bool("even_batches", self.even_batches)
        if self.sampler is not None and self.shuffle:
            raise SettingsError("sampler and shuffle=True exclude each other: the sampler decides the order.")


@dataclass(frozen=True, kw_only=True)
class Batching:
    """The settings that cut an epoch's draws into steps."""

    batch_size: int | None = None
    max_tokens: int | None = None
    bucket: bool = False
    drop_last: bool = False
    world_size: int = 1

    def __post_init__(self) -> None:
        check_int("batch_size", self.batch_size, 1, optional=True)
        check_int("max_tokens", self.max_tokens, 1, optional=True)
        check_int("world_size", self.world_size, 1, MAX_WORLD_SIZE)

    @property
    def by_length(self) -> bool:
        return self.bucket or self.max_tokens is not None


@dataclass(frozen=True, kw_only=True)
class Cursor:
    """A place in an epoch, the same on every rank. The server checks each field that is not `None`."""

    epoch: int = 0
    step: int = _setting(0, "Steps taken in this epoch.")
    consumed: int = _setting(0, "Draws taken by all ranks together. Counts only where `cut` is given.")
    draws: int | None = _setting(None, "Draws in the whole epoch.")
    fingerprint: str | None = _setting(None, "Of the dataset.")
    sampler: str | None = _setting(None, "Names the sampler and its arguments.")
    seed: int | None = None
    order: str | None = _setting(None, "A digest of the order, where it rests on more than arithmetic.")
    origin: Batching | None = _setting(None, "The cut that the epoch began with. Batching by length freezes it.")
    cut: Batching | None = _setting(None, "The cut in use. Other settings re-cut the remainder.")
    cut_step: int = _setting(0, "The step at which `cut` began.")
    cut_draw: int = _setting(0, "The draw at which `cut` began.")
    place: str | None = _setting(None, "In a streamed dataset: where `step` begins. Only the server reads it.")
    roster: str | None = _setting(None, "In a streamed dataset: the shards that `place` rests on.")

    def __post_init__(self) -> None:
        for name in ("epoch", "step", "consumed"):
            check_int(name, getattr(self, name), 0)
        check_int("cut_step", self.cut_step, 0, self.step)
        check_int("cut_draw", self.cut_draw, 0, self.consumed)
        check_int("draws", self.draws, 0, optional=True)
        check_int("seed", self.seed, -(2**63), 2**64 - 1, optional=True)

    @property
    def finished(self) -> bool:
        return self.consumed == self.draws

    def at_epoch(self, epoch: int) -> "Cursor":
        """The start of another epoch over the same data."""
        return Cursor(epoch=epoch, fingerprint=self.fingerprint, sampler=self.sampler, seed=self.seed)

    def after(self, step: int, consumed: int, place: str | None, last: bool) -> "Cursor":
        """Where a streamed dataset is once `step` is done. Only its last step tells how many draws the epoch has."""
        return replace(self, step=step + 1, consumed=consumed, place=place, draws=consumed if last else None)

    def to_dict(self) -> dict[str, Any]:
        return fields_in_use(self)

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "Cursor":
        """The inverse of `to_dict`. Fields of a later release are kept, to be sent back."""
        known, unknown = _split(Cursor, values)
        for name in known.keys() & ("origin", "cut"):
            batching, unknown[name] = _split(Batching, known[name])
            known[name] = Batching(**batching)
        unknown = {name: value for name, value in unknown.items() if value or name not in known}
        return _LaterCursor(**known, unknown=json.dumps(unknown, sort_keys=True)) if unknown else Cursor(**known)


@dataclass(frozen=True, kw_only=True)
class _LaterCursor(Cursor):
    """A cursor from a later server, with the fields that this release does not know as JSON."""

    unknown: str

    def to_dict(self) -> dict[str, Any]:
        values = fields_in_use(self)
        for name, value in json.loads(values.pop("unknown")).items():
            values[name] = values[name] | value if name in values else value
        return values


def fields_in_use(settings: Any) -> dict[str, Any]:
    """As `asdict`, without the fields that are `None`. A server refuses a key that it does not know, even as null."""
    return asdict(settings, dict_factory=lambda items: {name: value for name, value in items if value is not None})


def _split(kind: Any, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that are fields of this dataclass, and the others. Null stands for absent, where a field may be."""
    fields = kind.__dataclass_fields__
    known = {key: one for key, one in values.items() if key in fields and (one, fields[key].default) != (None, None)}
    return known, {key: one for key, one in values.items() if key not in fields and one is not None}


Cut = Batching  # Its name in pickles of the first release.
