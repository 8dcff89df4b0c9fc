"""From a cursor back to the settings that a trainer asks for, and to a state that it can load."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from batchwire.checkpoint import SavedParams, to_state, with_params
from batchwire.errors import SettingsError, StateError
from batchwire.wire.params import from_text
from batchwire.wire.settings import Batching, Cursor, SamplerSpec, Sampling
from batchwire_server.ipc.jobs import Description
from batchwire_server.sampling.resolve import resolve
from batchwire_server.sampling.runs import read_run, split_history
from batchwire_server.sampling.samplers import Sampler
from batchwire_server.sessions.session import EpochRead
from batchwire_server.sessions.streams.serving import resolve_streamed

MOST_LISTED = 4096  # Weights or indices of a trainer's own sampler that are written out.

_NUMBER = r"(-?\d{1,16})"
_SEQUENTIAL = re.compile(rf"sequential\(size={_NUMBER}\)")
_RANDOM = re.compile(rf"random\(size={_NUMBER}, num_samples={_NUMBER}, replacement=(True|False)\)")
_RANGE = re.compile(rf"listed\(range\({_NUMBER}, {_NUMBER}(?:, {_NUMBER})?\)\)")


def cursor_arguments(dataset: Description, cursor: Cursor, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Sampling` that read on from a cursor as its trainer did, unless `given` says otherwise."""
    order: dict[str, Any] | None = {}
    if cursor.sampler is not None and not given.keys() & {"shuffle", "sampler"}:
        order = _order_arguments(dataset, cursor.sampler)
    if order is None:
        raise StateError(
            f"This state's sampler is {split_history(cursor.sampler or '')[0]:.400}, which {dataset.name!r} does not "
            "serve. Either the data has changed, or the sampler is the trainer's own, whose weights or indices no "
            "state holds. Look at the trainer's session instead."
        )
    return order | ({} if cursor.cut is None else _cut_arguments(dataset, cursor.cut)) | given


def read_arguments(read: EpochRead) -> dict[str, Any]:
    """Those of a session's epoch. `sampler` is `None` where it is the trainer's own, and too long to write out."""
    settings = read.settings
    order = _order_arguments(read.dataset, settings.sampler.name)
    return {
        **({"sampler": _written_out(settings.sampler)} if order is None else order),
        **_cut_arguments(read.dataset, settings.cut),
        **({} if settings.even_batches else {"even_batches": False}),
        "seed": settings.seed,
        "rank": settings.rank,
    }


def needed_state(read: EpochRead, checks_sampler: bool) -> dict[str, Any] | None:
    """A state from which a new loader gives this epoch's batches, where the arguments alone give others.

    With `checks_sampler` there always is one, so that a loader with another sampler is refused.
    """
    cursor, sampler = replace(read.cursor, fingerprint=read.dataset.fingerprint), read.settings.sampler.name
    if read.dataset.stream is None:
        if not (checks_sampler or cursor.cut_step or split_history(sampler)[1]):
            return None
        cursor = replace(cursor, sampler=sampler, step=cursor.cut_step, consumed=cursor.cut_draw)
    elif cursor.place is None:
        return None
    params = SavedParams(from_text(read.variant.params), {}, {})
    return to_state(with_params(cursor, params), read.dataset.stream is not None)


def in_epoch(cursor: Cursor, epoch: int | None) -> Cursor:
    """A saved cursor, or the start of another epoch of its run."""
    if epoch is None or epoch == cursor.epoch:
        return cursor
    run = read_run(cursor.sampler) if cursor.sampler and split_history(cursor.sampler)[1] else None
    if run is not None and epoch < run.history.epoch:
        raise StateError(
            f"This run's data or weights changed after epoch {epoch}, so this state does not say what that epoch "
            "held. Use the earlier state, with the earlier data."
        )
    return cursor.at_epoch(epoch)


def _cut_arguments(dataset: Description, cut: Batching) -> dict[str, Any]:
    sizes = {"batch_size": cut.batch_size, "max_tokens": cut.max_tokens, "bucket": cut.bucket}
    return {
        **{name: value for name, value in sizes.items() if value and not dataset.defaults.unbatched},
        **({"drop_last": cut.drop_last} if cut.drop_last or dataset.defaults.drop_last else {}),
        "world_size": cut.world_size,
    }


def _order_arguments(dataset: Description, name: str) -> dict[str, Any] | None:
    """`None` where neither what is served nor the name itself gives this sampler."""
    name = split_history(name)[0]
    for arguments in _candidates(dataset, name):
        with suppress(SettingsError):
            asked = Sampling(**arguments)
            found = resolve_streamed(asked, dataset) if dataset.stream else resolve(asked, dataset.defaults)
            if found.sampler.name == name:
                return arguments
    return None


def _candidates(dataset: Description, name: str) -> Iterator[dict[str, Any]]:
    yield {}
    yield from ({"shuffle": shuffle} for shuffle in (True, False))
    yield from ({"sampler": served} for served in dataset.defaults.samplers)
    if found := _SEQUENTIAL.fullmatch(name):
        yield {"sampler": SamplerSpec(kind="sequential", size=int(found[1]))}
    elif found := _RANDOM.fullmatch(name):
        size, draws, replacement = int(found[1]), int(found[2]) or None, found[3] == "True"
        yield {"sampler": SamplerSpec(kind="random", size=size, num_samples=draws, replacement=replacement)}
    elif found := _RANGE.fullmatch(name):
        span = int(found[1]), int(found[2]), int(found[3] or 1)
        yield {"sampler": SamplerSpec(kind="sequential", index_range=span)}


def _written_out(sampler: Sampler) -> SamplerSpec | None:
    if sampler.values is None or len(sampler.values) > MOST_LISTED:
        return None
    values = sampler.values.tolist()
    if sampler.kind == "weighted":
        return SamplerSpec(kind="weighted", weights=values, num_samples=sampler.draws, replacement=sampler.replacement)
    if sampler.kind == "subset":
        return SamplerSpec(kind="subset", indices=values)
    return SamplerSpec(kind="sequential", index_list=values)
