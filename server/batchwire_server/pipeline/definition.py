"""The definition of what is served under one name: a dataset, and everything that turns its samples into batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from batchwire.errors import SettingsError
from batchwire.wire.settings import check_int
from batchwire_server.pipeline.defaults import LoaderSettings
from batchwire_server.pipeline.exposure import read_attributes
from batchwire_server.pipeline.hugging_face import infer_from
from batchwire_server.pipeline.streams.keyed import Keyed, is_keyed
from batchwire_server.pipeline.streams.mixed import MixedStream
from batchwire_server.pipeline.streams.sharded import Sharded
from batchwire_server.pipeline.torchvision_folders import folder_classes
from batchwire_server.pipeline.transformed import Transformed
from batchwire_server.pipeline.wrapped_loaders import unwrap

MAX_LANES = 1024


class Pipeline:
    """A dataset with its collation, and the facts that some samplers need.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, an `IterableDataset`, the result of `shards`, or a
            `DataLoader`, whose settings become the defaults.
        collate_fn: Turns a list of samples into a batch. Defaults to the `DataLoader`'s, else to torch's.
        lengths: For batching by length: one length per sample, or a function from a sample to its length.
        labels: For `sampler="balanced"`: one class per sample.
        label_names: The name of each label id, shown to trainers as `loader.label_names`.
        samplers: Samplers or batch samplers that a trainer can choose by name.
        on_error: `"skip"` drops a sample that raises or is `None`, and reports it to the trainer.
        reseed: Called with each batch's seed before it is loaded, to seed generators that the server cannot find.
        fingerprint: Names this version of the data in checkpoints. Defaults to a digest of a few samples.
        decode: Turns a row of token ids into one string per token, for the inspector.
        expose: Attributes of the dataset that trainers can read on `loader.dataset`, as they are at start-up.
            `classes` and `class_to_idx` need no naming.
        transform: A function of one sample, which runs before collation.
        lanes: For an `IterableDataset`: the copies of it that run, each as one `DataLoader` worker would. Defaults to
            the `DataLoader`'s `num_workers`, or 1.
        exact: For an `IterableDataset` that does not repeat itself: `False` allows a fresh pass after a fault or a
            resume, in place of a `StateError`.
        cache: Keeps what the dataset returns, before `transform`, in the server's cache folder. The dataset must give
            the same sample each time, so all that is random belongs in `transform`.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        collate_fn: Callable[[Any], Any] | None = None,
        lengths: Any = None,
        labels: Any = None,
        label_names: Sequence[str] | None = None,
        samplers: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        reseed: Callable[[int], object] | None = None,
        fingerprint: str | None = None,
        decode: Callable[[list[int]], list[str]] | None = None,
        expose: Sequence[str] = (),
        transform: Callable[[Any], Any] | None = None,
        lanes: int | None = None,
        exact: bool = True,
        cache: bool = False,
    ) -> None:
        self.defaults = LoaderSettings(from_loader=False)
        own = dataset
        dataset, collate_fn = unwrap(dataset, collate_fn)
        if isinstance(dataset, DataLoader):
            collate_fn = dataset.collate_fn if collate_fn is None else collate_fn
            self.defaults, loader, dataset = LoaderSettings.of(dataset, own), dataset, dataset.dataset
            if is_keyed(loader):
                dataset = Keyed(dataset, loader.sampler, loader.batch_sampler)
                self.defaults = replace(
                    self.defaults, seed=self.defaults.default_seed(), sampler=None, batch_size=None, unbatched=True
                )
        inferred = infer_from(dataset) if transform is None else infer_from(dataset).transformed()
        if not is_streamed(dataset):
            _check_map_style(dataset)
        lengths = inferred.lengths if lengths is None else lengths
        if labels is None:
            labels, label_names = inferred.labels, inferred.label_names if label_names is None else label_names
        # What a torchvision folder gave. Checkpoints and mixes from before it gave anything must keep working.
        self.folder_labels: Any = None
        self.folder_names: list[str] | None = None
        if labels is None:
            self.folder_labels, self.folder_names = folder_classes(dataset)
            labels = self.folder_labels
        if on_error not in ("raise", "skip"):
            raise SettingsError(f'on_error must be "raise" or "skip", not {on_error!r}.')
        _check_column("lengths", None if callable(lengths) else lengths, dataset)
        _check_column("labels", labels, dataset)
        functions = {"collate_fn": collate_fn, "reseed": reseed, "decode": decode, "transform": transform}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise SettingsError(f"{name} must be a function, not a {type(function).__name__}.")
        if samplers is not None and not (isinstance(samplers, Mapping) and all(type(key) is str for key in samplers)):
            raise SettingsError('samplers must be a dict by name, such as {"mine": sampler}.')
        if samplers and "balanced" in samplers:
            raise SettingsError('The sampler name "balanced" is built in. Give yours another name.')
        if samplers and is_streamed(dataset):
            raise SettingsError("A sampler chooses samples by index, and a streamed dataset has none.")
        _check_lanes(dataset, lanes, exact)
        _check_cache(dataset, cache)
        self.dataset = dataset
        self.transform, self.lanes, self.exact = transform, lanes, exact
        self.collate_fn: Callable[[Any], Any] = inferred.collate_fn if collate_fn is None else collate_fn
        self.lengths = lengths
        self.labels = labels
        self.label_names = self.folder_names if label_names is None else [str(name) for name in label_names]
        self.samplers = dict(samplers or {})
        self.on_error = on_error
        self.reseed = reseed
        self.fingerprint = fingerprint
        self.decode = decode
        self.attributes = read_attributes(dataset.dataset if isinstance(dataset, Keyed) else dataset, expose)
        if (transform is not None or cache) and not is_streamed(dataset):
            self.dataset, self.transform = Transformed(dataset, transform, cache), None

    @property
    def fingerprinted_labels(self) -> Any:
        """The labels that the fingerprint of the first release covers, if any."""
        return None if self.labels is self.folder_labels else self.labels


def is_map_style(dataset: object) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, type)


def is_streamed(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset | MixedStream)


def has_lanes(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) and not isinstance(dataset, Sharded)


def _check_lanes(dataset: object, lanes: object, exact: object) -> None:
    check_int("lanes", lanes, 1, MAX_LANES, optional=True)
    if has_lanes(dataset) and not callable(getattr(dataset, "__iter__", None)):
        raise SettingsError(f"An IterableDataset needs an __iter__ method, and this {type(dataset).__name__} has none.")
    if not isinstance(exact, bool):
        raise SettingsError(f"exact must be True or False, not {exact!r}.")
    if not has_lanes(dataset) and (lanes is not None or not exact):
        raise SettingsError(
            f"{'exact' if lanes is None else 'lanes'} is for an IterableDataset, and every worker can load any part "
            f"of this {type(dataset).__name__}, exactly. Leave it out. A mix takes it from each of its parts."
        )


def _check_cache(dataset: object, cache: object) -> None:
    if not isinstance(cache, bool):
        raise SettingsError(f"cache must be True or False, not {cache!r:.80}. The server's --cache-dir says where.")
    if cache and is_streamed(dataset):
        name = type(dataset.dataset if isinstance(dataset, Keyed) else dataset).__name__
        raise SettingsError(
            f"cache=True keeps samples by their index from 0, and this {name} has none. It needs a dataset with "
            "__len__ and __getitem__. In a mix, give it to each such part."
        )


def _check_column(name: str, values: Any, dataset: Any) -> None:
    if values is None:
        return
    if is_streamed(dataset):
        advice = "Give a function from a sample to its length." if name == "lengths" else "Leave it out."
        raise SettingsError(f"{name} goes by index, and a streamed dataset has none. {advice}")
    if not is_map_style(values) or isinstance(values, str | Mapping):
        raise SettingsError(
            f"{name} must be a list or an array with one entry a sample, not a {type(values).__name__}."
        )
    if len(values) != (size := len(dataset)):
        raise SettingsError(f"{name} has {len(values)} entries, but the dataset has {size} samples.")


def _check_map_style(dataset: object) -> None:
    kind = type(dataset).__name__
    if not is_map_style(dataset) or isinstance(dataset, str | bytes):
        raise SettingsError(f"A dataset needs __len__ and __getitem__ over its samples, and this {kind} is not one.")
    # A TensorDict is a mapping of columns, and gives rows by index.
    if isinstance(dataset, Mapping) and not hasattr(dataset, "__getitems__") and dataset and 0 not in dataset:
        raise SettingsError(
            f"Samples are read by their index from 0, and this {kind} has keys such as {next(iter(dataset))!r:.80}. "
            "Serve torch.utils.data.Subset(dataset, keys), or one of its values."
        )
