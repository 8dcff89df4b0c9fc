"""The description of a pipeline, for the HTTP process, which never imports one."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from batchwire.errors import DataError, SettingsError
from batchwire.wire.codec.fields import flatten, outline
from batchwire_server.ipc.jobs import Description
from batchwire_server.pipeline.attributes import exposed
from batchwire_server.pipeline.defaults import as_sampler
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.sampling.resolve import Defaults
from batchwire_server.sampling.samplers import Sampler
from batchwire_server.transforms.mix import Mixture
from batchwire_server.worker.fingerprint import Loads, fingerprint, probe_digests, probe_indices
from batchwire_server.worker.user_samplers import yields_lists

_MAX_FIELDS = 64


def describe(fetcher: Fetcher, probe: bool) -> Description:
    pipeline = fetcher.pipeline
    fetcher.begin(0)
    defaults = _defaults(fetcher)
    indices, loads = probe_indices(defaults.size) if probe else [], Loads()
    notes = []
    if pipeline.defaults.has_local_options:
        notes.append("its num_workers and pin_memory are ignored: use --workers here, and device= on the trainer")
    if not probe:
        notes.append("a sample that was tried killed its worker, so the fingerprint covers no sample")
    # Fingerprint, fields and probe must come in this order: a collate function may change the dataset's samples.
    return Description(
        name=fetcher.name,
        fingerprint=str(pipeline.fingerprint or fingerprint(fetcher, indices, loads)),
        defaults=defaults,
        fields=_fields(fetcher, indices),
        probe=probe_digests(fetcher, indices, loads),
        label_names=pipeline.label_names,
        on_error=pipeline.on_error,
        has_lengths=pipeline.lengths is not None and not callable(pipeline.lengths),
        pad_multiple=_padding(pipeline.collate_fn, "multiple", "pad_to_multiple_of") or 1,
        max_length=_padding(pipeline.collate_fn, "max_length") if hasattr(pipeline.collate_fn, "multiple") else None,
        notes=notes,
        attributes=exposed(pipeline),
    )


def _defaults(fetcher: Fetcher) -> Defaults:
    pipeline, dataset, size = fetcher.pipeline, fetcher.dataset, len(fetcher.dataset)
    batched = [name for name, sampler in pipeline.samplers.items() if yields_lists(fetcher, sampler)]
    if batched and fetcher.unbatched and not fetcher.list_keys:
        raise SettingsError(
            f"The sampler {min(batched)!r} yields batches, and a DataLoader with batch_size=None makes none."
        )
    named = {name: as_sampler(value, size, name, name in batched) for name, value in pipeline.samplers.items()}
    if pipeline.labels is not None:
        named["balanced"] = Sampler("balanced", f"balanced(size={size})", size)
    mix = (tuple(dataset.sizes), tuple(dataset.weights), dataset.epoch_size) if isinstance(dataset, Mixture) else None
    return replace(pipeline.defaults.as_data(size, fetcher.list_keys), samplers=named, mix=mix)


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
