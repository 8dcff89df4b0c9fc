"""What the HTTP process needs to know about a pipeline that it never imports."""

from itertools import islice
from typing import Any

from batchwire.errors import DataError
from batchwire.wire.codec.fields import flatten, outline
from batchwire_server.ipc.jobs import Description
from batchwire_server.pipeline.defaults import sampling_defaults
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.sampling.resolve import Defaults
from batchwire_server.worker.fingerprint import fingerprint, probe_indices
from batchwire_server.worker.user_samplers import yields_lists

_MAX_FIELDS = 64


def describe(fetcher: Fetcher, probe: bool) -> Description:
    pipeline = fetcher.pipeline
    fetcher.begin(0)
    batched = frozenset(name for name, sampler in pipeline.samplers.items() if yields_lists(fetcher, sampler))
    defaults = sampling_defaults(pipeline, batched, fetcher.list_keys)
    notes = []
    if pipeline.loader is not None and (pipeline.loader.num_workers or pipeline.loader.pin_memory):
        notes.append("its num_workers and pin_memory are ignored: use --workers here, and device= on the trainer")
    if not probe:
        notes.append("a sample that was tried killed its worker, so the fingerprint covers no sample")
    return Description(
        name=fetcher.name,
        fingerprint=str(pipeline.fingerprint or fingerprint(fetcher, probe)),
        defaults=defaults,
        fields=_fields(fetcher, defaults) if probe else {},
        label_names=pipeline.label_names,
        on_error=pipeline.on_error,
        has_lengths=pipeline.lengths is not None and not callable(pipeline.lengths),
        pad_multiple=_padding(pipeline.collate_fn, "multiple", "pad_to_multiple_of") or 1,
        max_length=_padding(pipeline.collate_fn, "max_length") if hasattr(pipeline.collate_fn, "multiple") else None,
        notes=notes,
    )


def _padding(collate_fn: Any, *names: str) -> int | None:
    """A setting of `PadCollate`, or of a transformers collator."""
    return next((value for name in names if type(value := getattr(collate_fn, name, None)) is int), None)


def _fields(fetcher: Fetcher, defaults: Defaults) -> dict[str, dict[str, Any]]:
    """The fields of a batch of one sample: the first that works."""
    for index in probe_indices(defaults.size):
        try:
            fetcher.seed(0, 0, index)
            samples, skipped = fetcher.load([index])
            if not skipped:
                batch = fetcher.collate(samples, [index])
                return {path: outline(leaf) for path, leaf in islice(flatten(batch), _MAX_FIELDS)}
        except DataError:
            continue
    return {}
