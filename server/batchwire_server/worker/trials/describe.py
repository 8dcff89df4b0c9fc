"""The description of a pipeline, for the HTTP process, which never imports one."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from batchwire.errors import DataError, SettingsError
from batchwire.wire import fingerprints
from batchwire.wire.codec.fields import flatten, outline
from batchwire_server.ipc.jobs import Description
from batchwire_server.pipeline.defaults import as_sampler
from batchwire_server.pipeline.exposure import exposed
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.pipeline.reach import held_by
from batchwire_server.pipeline.snapshots import Snapshot, can_undo
from batchwire_server.pipeline.transformed import untransformed
from batchwire_server.sampling.resolve import Defaults
from batchwire_server.sampling.samplers import Sampler
from batchwire_server.transforms.mix import Mixture
from batchwire_server.transforms.packed_rows import PackedRows
from batchwire_server.worker.trials.fingerprint import Examination, Fingerprint
from batchwire_server.worker.trials.levers import unused_levers
from batchwire_server.worker.trials.loader_subclasses import check_subclass
from batchwire_server.worker.user_samplers import begin_sampler, check_sampler, yields_lists

_MAX_FIELDS = 64
_MAX_NAMED = 8


def describe(fetcher: Fetcher, probe: bool) -> Description:
    pipeline = fetcher.pipeline
    fetcher.begin(0)
    for loader in pipeline.defaults.subclassed:
        check_subclass(fetcher, loader)
    defaults, examination = _defaults(fetcher), Examination(fetcher, probe)
    # Fingerprint, fields and probe must come in this order: a collate function may change the dataset's samples.
    given, content = fingerprints.split(str(pipeline.fingerprint or ""))  # It may be a copy of one that was computed.
    fingerprint = Fingerprint(given, content) if given else examination.fingerprint()
    fields, digests = _fields(fetcher, examination.indices), examination.probe()
    for sampler in (pipeline.defaults.sampler, *pipeline.samplers.values()):
        _check_effects(fetcher, sampler, examination)
    return Description(
        name=fetcher.name,
        fingerprint=fingerprint.name,
        content=fingerprint.content,
        aliases=fingerprint.aliases,
        defaults=defaults,
        fields=fields,
        probe=digests,
        label_names=pipeline.label_names,
        on_error=pipeline.on_error,
        has_lengths=pipeline.lengths is not None and not callable(pipeline.lengths),
        pad_multiple=_padding(pipeline.collate_fn, "multiple", "pad_to_multiple_of") or 1,
        max_length=_padding(pipeline.collate_fn, "max_length") if hasattr(pipeline.collate_fn, "multiple") else None,
        notes=list(_notes(fetcher)),
        warnings=[f"{fetcher.name}: {warning}" for warning in _warnings(fetcher, examination)],
        slow_epochs=fetcher.epochs.slow,
        attributes=exposed(pipeline),
        levers=unused_levers(fetcher.dataset),
        has_loader=pipeline.defaults.loader is not None,
    )


def _check_effects(fetcher: Fetcher, sampler: Any, examination: Examination) -> None:
    """Refuses a sampler that changes the samples, since it runs in one worker only."""
    if type(sampler).__module__.startswith("torch.") or all(
        one.value is not untransformed(fetcher.dataset) for one in held_by(sampler)
    ):
        return
    snapshot = Snapshot({"dataset": fetcher.dataset})
    begin_sampler(fetcher, sampler, 1)
    if not (changes := [change for change in snapshot.changes().values() if can_undo(change[0])]):
        return
    for cell, before in changes:
        cell.restore(before)
    fetcher.begin(1)  # The dataset's own set_epoch may make the same change.
    if fields := examination.changed_by(partial(begin_sampler, fetcher, sampler, 1)):
        raise SettingsError(
            f"Its {type(sampler).__name__} changes {changes[0][0].place.path}, and so the batches' {_some(fields)}. "
            "A sampler runs in one worker, and the others would not see that. Make the change in a set_epoch method "
            "of the dataset, which every worker calls."
        )
    fetcher.begin(0)


def _notes(fetcher: Fetcher) -> Iterator[str]:
    if fetcher.pipeline.defaults.has_local_options:
        yield "its num_workers and pin_memory are ignored: use --workers here, and device= on the trainer"
    if paths := fetcher.generators.paths:
        yield f"seeding for each batch: {_some(paths)}"
    if inner := [path for path in fetcher.epochs.targets if path != "dataset"]:
        yield f"calling set_epoch on {_some(inner)}"


def _warnings(fetcher: Fetcher, examination: Examination) -> Iterator[str]:
    if len(fetcher.dataset) and not examination.indices and not fetcher.pipeline.fingerprint:
        yield (
            "a sample that was tried at start-up killed its worker or outlasted batch_timeout, twice. So the "
            "fingerprint covers no sample, and states do not fit a server on which those samples load. Find the sample "
            "with `batchwire check`, or name the data with Pipeline(fingerprint=...)."
        )
    if fields := examination.unrepeated:
        yield (
            f"the same batch came out differently under the same seed, in {_some(fields)}. So a resumed run, a retry "
            "or another number of workers gets other data, and workers may repeat each other's draws. Usual causes: "
            "a generator that is made with no seed for each sample, one that the server cannot see, which "
            "Pipeline(reseed=...) can seed, state that is kept between samples, or the clock."
        )
    if fetcher.epochs.keeps_data:
        fetcher.epochs.leave()
        fetcher.begin(0)
        if fields := examination.probe_again():
            yield (
                f"set_epoch(0) gave other samples the second time, in {_some(fields)}. Each worker makes the call "
                "itself, so workers disagree about the data, and samples may be repeated or missed. Draw from "
                "`random`, NumPy, torch or a generator that the dataset holds, or seed one from the epoch."
            )
    if fields := examination.copied:
        yield (
            f"{_some(fields)} follows the state of {_some(fetcher.generators.paths)} without drawing from it, and the "
            "server seeds that anew for each batch. If it must stay fixed, set it in Pipeline(reseed=...)."
        )
    if classes := examination.unread:
        yield (
            f"the fingerprint cannot read the content of {_some(classes)}, so a change there would go unnoticed on "
            "resume. Name this version of the data with Pipeline(fingerprint=...)."
        )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more


def _defaults(fetcher: Fetcher) -> Defaults:
    pipeline, dataset, size = fetcher.pipeline, untransformed(fetcher.dataset), len(fetcher.dataset)
    check_sampler(fetcher, pipeline.defaults.sampler)
    batched = [name for name, sampler in pipeline.samplers.items() if yields_lists(fetcher, sampler)]
    if batched and fetcher.unbatched and not fetcher.list_keys:
        raise SettingsError(
            f"The sampler {min(batched)!r} yields batches, and a DataLoader with batch_size=None makes none."
        )
    named = {name: as_sampler(value, size, name, name in batched) for name, value in pipeline.samplers.items()}
    if pipeline.labels is not None:
        named["balanced"] = Sampler("balanced", f"balanced(size={size})", size)
    packed = tuple(
        isinstance(untransformed(part), PackedRows)
        for part in (dataset.parts if isinstance(dataset, Mixture) else [dataset])
    )
    defaults = replace(pipeline.defaults.as_data(size, fetcher.list_keys), samplers=named, packed=packed)
    if not isinstance(dataset, Mixture):
        return defaults
    mix = tuple(dataset.sizes), tuple(dataset.weights), dataset.epoch_size
    return replace(defaults, mix=mix, mix_names=tuple(dataset.names), mix_changes=dataset.changes)


def _padding(collate_fn: Any, *names: str) -> int | None:
    """A setting of `PadCollate`, or of a transformers collator."""
    return next((value for name in names if type(value := getattr(collate_fn, name, None)) is int), None)


def _fields(fetcher: Fetcher, indices: list[int]) -> dict[str, dict[str, Any]]:
    """The fields of a batch of one sample: the first that works."""
    for index in indices:
        with suppress(DataError):
            fetcher.seed(0, 0, index)
            samples, _, skipped = fetcher.fetch([index])
            if not skipped:
                batch = fetcher.collate(samples, [index])
                return {path: outline(leaf) for path, leaf in islice(flatten(batch), _MAX_FIELDS)}
    return {}
