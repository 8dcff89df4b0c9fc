"""The attributes of a dataset that trainers may read on `loader.dataset`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, Subset

from batchwire.errors import DataError, LimitError, SettingsError
from batchwire.wire.codec.encode import encode_batch

if TYPE_CHECKING:
    from batchwire_server.pipeline.definition import Pipeline

_USUAL = ("classes", "class_to_idx")  # Exposed without being asked for, where they can be sent.
_ENCODINGS = ("types",)  # Every client that asks for attributes can read these.
_MAX_BYTES = 2**26  # Of one attribute. The HTTP process holds them all.


def read_attributes(dataset: Any, expose: Any) -> dict[str, Any]:
    """The values of the usual attributes and of those in `expose`. Refuses one of the latter that cannot be served."""
    names = list(expose) if isinstance(expose, Iterable) and not isinstance(expose, str) else [None]
    if not all(isinstance(name, str) and name.isidentifier() and not name.startswith("_") for name in names):
        raise SettingsError(f'expose must list public attributes, such as ["mean", "std"], not {expose!r:.80}.')
    found = {}
    for name in _USUAL:
        with suppress(Exception):  # A property may raise anything, and nobody has asked for this one.
            found[name] = _read(dataset, name)
    return found | {str(name): _read(dataset, str(name)) for name in names}


def exposed(pipeline: "Pipeline") -> dict[str, bytes]:
    """Each as a frame, which the HTTP process hands on without opening."""
    return {name: _frame(name, value) for name, value in pipeline.attributes.items()}


def shared_attributes(sources: Iterable["Pipeline"]) -> dict[str, Any]:
    """For a pipeline made from others: what they all agree on, less what goes by their own samples' indices."""
    first, *others = (
        {name: value for name, value in one.attributes.items() if not _is_per_sample(name, value, one.dataset)}
        for one in sources
    )
    return {
        name: value
        for name, value in first.items()
        if all(name in other and _frame(name, other[name]) == _frame(name, value) for other in others)
    }


def _read(dataset: Any, name: str) -> Any:
    owner = dataset
    while isinstance(owner, Subset) and not hasattr(owner, name):
        owner = owner.dataset
    try:
        value = getattr(owner, name)
    except AttributeError:
        raise SettingsError(f"expose names {name!r}, and this {type(owner).__name__} has no such attribute.") from None
    if owner is not dataset and _is_per_sample(name, value, owner):
        raise SettingsError(
            f"expose names {name!r}, which has an entry for each sample of the whole {type(owner).__name__}, so its "
            f"indices would not be the Subset's. Set subset.{name} to the entries of its own samples."
        )
    _frame(name, value)
    return value


def _is_per_sample(name: str, value: Any, dataset: Any) -> bool:
    if name in _USUAL or isinstance(value, str | bytes | Mapping) or isinstance(dataset, IterableDataset):
        return False
    return bool(hasattr(value, "__len__") and getattr(value, "ndim", 1) and len(value) == len(dataset))


def _frame(name: str, value: Any) -> bytes:
    try:
        return b"".join(encode_batch(value, {"step": 0, "consumed": 0}, _ENCODINGS, max_bytes=_MAX_BYTES))
    except DataError as error:
        fault = f"dataset.{name}{str(error).removeprefix('batch')}"
        raise SettingsError(f"expose names {name!r}, which cannot be sent: {fault}") from None
    except LimitError:
        raise SettingsError(f"expose names {name!r}, which is past the limit of {_MAX_BYTES >> 20} MB.") from None
