"""The iterable that a training loop sees."""

import numbers
import os
import time
import warnings
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch

from batchwire.checkpoint import from_state, to_state
from batchwire.delivery.batches import BatchInfo, batches
from batchwire.delivery.devices import Delivery, choose_delivery, parse_device
from batchwire.errors import SettingsError, StateError
from batchwire.integrations.accelerate import AccelerateLoop
from batchwire.integrations.dataloader import DataLoaderAttributes
from batchwire.integrations.lightning import FitLoop
from batchwire.progress import Progress
from batchwire.ranks import find_ranks
from batchwire.stats import Meter, Stats
from batchwire.streams.session import SPECULATIVE_STEPS, Session
from batchwire.transport.connection import connect
from batchwire.wire import fingerprints
from batchwire.wire.batching import rank_draws
from batchwire.wire.codec.decode import build_batch
from batchwire.wire.messages import EpochLayout
from batchwire.wire.samplers import generator_seed, indices_spec, sampler_spec
from batchwire.wire.settings import MAX_WORLD_SIZE, Cursor, SamplerSpec, Sampling, check_int


class RemoteLoader(DataLoaderAttributes):
    """An iterable of batches from a `batchwire serve` server. Each loop over it takes the next epoch.

    Nothing is sent until it is first used. `None` stands for the served default.

    Args:
        url: The server, such as "http://cpu-box:8470", or a list of identical servers to draw on at once.
        dataset: The name that it is served under.
        batch_size: Samples per batch on each rank.
        shuffle: Shuffle anew each epoch.
        sampler: One of torch's `SequentialSampler`, `RandomSampler`, `SubsetRandomSampler` and
            `WeightedRandomSampler`; a list, range, array or tensor of indices, taken in order; "balanced"; or the
            name of one of the served pipeline's samplers.
        drop_last: Drop the final incomplete step.
        seed: Seeds the order and all augmentation. Default: the restored state's, else the generator's, else 0.
        bucket: Batch samples of similar length together.
        max_tokens: The most padded tokens (rows x longest) in a batch. Only an explicit `batch_size` caps the rows.
        rank: Default: from `torch.distributed`, else `RANK`, else 0.
        world_size: Default: from `torch.distributed`, else `WORLD_SIZE`, else 1.
        even_batches: Repeat samples where nothing else gives every rank the same number of steps.
        device: Where tensors are delivered. Default: the CPU.
        pin_memory: Default: on for a CUDA device.
        prefetch: Batches to receive ahead. Default: as many as fit 64 MB, from 2 to 256.
        token: Default: `BATCHWIRE_TOKEN`.
        ca: A PEM file of the authority that signed the server's certificate. Default: `BATCHWIRE_CA`.
        timeout: Seconds of silence after which a connection counts as lost. A working server is never silent.
        retry_for: Seconds to keep reconnecting. A server that has never answered gets 5 at most.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        dataset: str,
        *,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        sampler: Any = None,
        drop_last: bool | None = None,
        seed: int | None = None,
        bucket: bool = False,
        max_tokens: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_batches: bool = True,
        device: torch.device | str | int | None = None,
        pin_memory: bool | None = None,
        prefetch: int | None = None,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        timeout: float = 30,
        retry_for: float = 300,
    ) -> None:
        if not isinstance(dataset, str) or not dataset:
            raise SettingsError(f"dataset is the name that the server gives it, not {dataset!r:.80}.")
        self._rank, self._world_size, prefetch = _integer(rank), _integer(world_size), _integer(prefetch)
        check_int("world_size", self._world_size, 1, MAX_WORLD_SIZE, optional=True)
        check_int("rank", self._rank, 0, (self._world_size or MAX_WORLD_SIZE) - 1, optional=True)
        check_int("prefetch", prefetch, 1, optional=True)
        _check_seconds("timeout", timeout, 0.1, 86_400)
        _check_seconds("retry_for", retry_for, 0, float("inf"))
        self._sampling = Sampling(
            batch_size=_integer(batch_size),
            shuffle=shuffle,
            sampler=_as_data(sampler),
            drop_last=drop_last,
            seed=_integer(seed),
            bucket=bucket,
            max_tokens=_integer(max_tokens),
            even_batches=even_batches,
        )
        self._device, self._pin_memory = parse_device(device), pin_memory
        self._remote = Session(connect(url, token=token, ca=ca, timeout=timeout), dataset, retry_for, prefetch)
        self._progress = Progress(Cursor(seed=generator_seed(sampler) if seed is None else None))
        self._delivery: Delivery | None = None
        self._meter = Meter()
        self._running = 0
        self._steps: int | None = None  # Of this rank, in the latest loop's epoch.
        self._told: dict[int, int] = {}  # What len() first gave for a whole epoch, by world size.
        self._warned: set[str] = set()
        self.last: BatchInfo | None = None

    def __iter__(self) -> Generator[Any]:
        """The epoch binds at the first `next()`. Leaving the loop in any way ends its thread and its stream."""
        return self._loop_from(None)

    def __len__(self) -> int:
        """This rank's steps in the running epoch, or else in the next: those taken plus those left."""
        if self._running and self._steps is not None:
            return self._steps
        layout = self._upcoming()
        if not layout.cursor.cut_step:
            self._told.setdefault(self._ranked().world_size, layout.steps)
        return layout.steps

    def set_epoch(self, epoch: int) -> None:
        """Names the next loop's epoch. A restored place is kept if it lies in that epoch."""
        check_int("epoch", epoch := _integer(epoch), 0)
        self._progress.named = epoch

    def state_dict(self) -> dict[str, Any]:
        """What the loop has received so far. It is the same on every rank, and holds only primitive values."""
        progress = self._progress
        cursor = progress.cursor if self._running or progress.named is None else progress.upcoming()
        if cursor.fingerprint is None:
            cursor = self._remote.layout(self._ranked(), cursor).cursor.at_epoch(cursor.epoch)
        assert cursor.fingerprint is not None
        return to_state(
            replace(cursor, fingerprint=fingerprints.join(cursor.fingerprint, self._remote.identity.content))
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from a saved state. Raises `StateError` for one of other data or another order."""
        cursor = from_state(state)
        fingerprint, content = fingerprints.split(cursor.fingerprint)
        cursor = replace(cursor, fingerprint=fingerprint)
        self._remote.identity.check_content(self._remote.layout(self._ranked(), cursor), content)
        self._remote.release_all()
        self._progress.move_to(cursor, used=False)
        self._steps = None

    def peek(self, step: int = 0) -> Any:
        """One batch of the running epoch, or else of the next. It moves no cursor."""
        check_int("step", step := _integer(step), 0)
        cursor = self._progress.base if self._running else self._progress.upcoming()
        delivery = self._deliver()
        message = self._remote.one_batch(self._ranked(), cursor, step, delivery.allocate)
        return build_batch(message, delivery.claim(delivery.stage(message)))

    def stats(self) -> Stats:
        """Time waited, throughput, and the bottleneck with what to change. Print it."""
        return self._meter.read(self._remote.sessions())

    @property
    def batch_size(self) -> int | None:
        """The most samples in a batch, or `None` where a token budget or a batch sampler decides."""
        if self._sampling.batch_size is not None or self._sampling.max_tokens is not None:
            return self._sampling.batch_size
        served: int | None = self._remote.info()["defaults"]["batch_size"]
        return served

    @property
    def label_names(self) -> list[str] | None:
        """The name of each label id, where the server knows them."""
        names: list[str] | None = self._remote.info().get("label_names")
        return names

    def close(self) -> None:
        """Ends any running loop and the session. The state stays good, and a new loop opens a new session."""
        self._remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"RemoteLoader({self._remote.url!r}, {self._remote.dataset!r})"

    def __getstate__(self) -> dict[str, Any]:
        # Pickles of every release must open: keep these attributes' names, and give a new one a class-level default.
        own = {"_progress": replace(self._progress), "_delivery": None, "_meter": Meter(), "_running": 0}
        return {**vars(self), **own, "_told": dict(self._told)}

    def _ranked(self) -> Sampling:
        rank, world_size = find_ranks(self._rank, self._world_size)
        return replace(self._sampling, rank=rank, world_size=world_size)

    def _upcoming(self) -> EpochLayout:
        return self._remote.layout(self._ranked(), self._progress.upcoming())

    def _lightning_epoch(self, epoch: int, fit: FitLoop) -> None:
        fit.restore_loaders()
        self.set_epoch(epoch)
        if fit.take_length(self._upcoming()):
            self._told.clear()

    def _size(self) -> int:
        size: int = self._remote.info()["size"]
        return size

    def _samples(self) -> int:
        """This rank's, in the running epoch or else the next. As in torch, those that `drop_last` drops count too."""
        cursor = self._progress.base if self._running and self._progress.base.cut else self._upcoming().cursor
        assert cursor.draws is not None and cursor.cut is not None
        sampling = self._ranked()
        return rank_draws(cursor.draws, replace(cursor.cut, drop_last=False), sampling.rank, sampling.even_batches)

    def _fewest_steps(self, sampling: Sampling, layout: EpochLayout) -> int:
        if sampling.even_batches:
            return layout.epoch_steps
        return self._remote.layout(replace(sampling, rank=sampling.world_size - 1), layout.cursor).steps

    def _deliver(self) -> Delivery:
        if self._delivery is None:
            self._delivery = choose_delivery(self._device, self._pin_memory)
        return self._delivery

    def _loop_from(self, step: int | None) -> Generator[Any]:
        """`step` is a count of batches to skip. It counts from the epoch's start, so it adds nothing to a state's."""
        cursor = self._progress.upcoming()
        if step is not None and step != cursor.step:
            if cursor.step:
                raise StateError(
                    f"The restored state is at step {cursor.step} of epoch {cursor.epoch}, and {step} batches were "
                    "to be skipped. A restored loader goes on by itself: loop over it without skip_first_batches."
                )
            cursor = replace(cursor.at_epoch(cursor.epoch), step=step)
        yield from self._loop(cursor)

    def _loop(self, cursor: Cursor) -> Generator[Any]:
        sampling, delivery, progress, meter = self._ranked(), self._deliver(), self._progress, self._meter
        if sampling.world_size > 1 and progress.used and progress.named is None and progress.step < (self._steps or 0):
            warnings.warn(
                f"Epoch {progress.base.epoch} was left at step {progress.step}, so this loop takes epoch "
                f"{cursor.epoch}. If other ranks did not leave it too, they are now on different epochs. "
                "Call set_epoch before each loop, or use peek() to look at a batch.",
                stacklevel=3,
            )
        source = self._remote.open(sampling, cursor, delivery.allocate)
        started = meter.start()
        self._running += 1
        accelerate = None
        try:
            layout = source.get()
            assert isinstance(layout, EpochLayout)
            meter.waited += time.perf_counter() - started
            self._check_length(layout, self._told.get(sampling.world_size))
            self._check_mix()
            for warning in layout.warnings:
                self._warn_once(warning, warning)
            base, may_speculate = layout.cursor, not layout.slow_epochs
            progress.move_to(base, used=True)
            self._steps = layout.steps
            accelerate = AccelerateLoop.join(layout, partial(self._fewest_steps, sampling, layout))
            for message, batch in batches(source, delivery, meter):
                step, consumed, indices, skipped, repeated = message[:5]
                if repeated and not skipped:
                    self._warn_once("repeated", _REPEATED)
                if may_speculate and (source.complete or step + SPECULATIVE_STEPS >= layout.steps):
                    may_speculate = False
                    self._remote.speculate(sampling, base.at_epoch(base.epoch + 1), delivery.allocate)
                self.last = BatchInfo(base.epoch, step, indices, [*skipped], repeated)
                progress.base, progress.step, progress.consumed = base, step + 1, consumed
                if accelerate is not None:
                    accelerate.advance(step, consumed)
                yield batch
            # A rank may have fewer steps than the others, and must still save the same state.
            progress.base, progress.step, progress.consumed = base, layout.epoch_steps, base.draws or 0
        finally:
            self._running -= 1
            meter.stop(started)
            meter.reconnects += source.stream.retry.outages
            self._remote.release(source)
            if accelerate is not None:
                accelerate.leave()

    def _check_length(self, layout: EpochLayout, told: int | None) -> None:
        if told not in (None, layout.steps) and not layout.cursor.cut_step:
            self._warn_once(
                "length",
                f"Epoch {layout.cursor.epoch} has {layout.steps} steps, and len() first gave {told}. "
                "Code that reads len() once, as the Hugging Face Trainer does, cuts longer epochs short. "
                "A fixed batch_size, or a sampler without replacement, keeps it constant.",
            )

    def _check_mix(self) -> None:
        """Indices in order, and weights for each sample, say exactly what is wanted. The other samplers do not."""
        spec = self._sampling.sampler
        is_uniform = isinstance(spec, SamplerSpec) and spec.kind != "weighted" and not spec.lists_indices
        if is_uniform and (weights := self._remote.info().get("mix_weights")):
            self._warn_once(
                "mix",
                f"{self._remote.dataset!r} is a mix, and this sampler ignores its weights, {weights}: it draws from "
                "the parts joined end to end. Leave sampler out, and pass shuffle=, to draw by the weights. To "
                "choose the samples yourself, pass a list or range of indices, or a WeightedRandomSampler.",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=4)


_REPEATED = (
    "The last step has too few samples for every rank, so this rank repeats some; loader.last.repeated counts them. "
    "Pass even_batches=False to evaluate each sample exactly once, or drop_last=True. "
    "Accelerate's gather_for_metrics and the Hugging Face Trainer leave the repeats out by themselves."
)


def _integer(value: Any) -> Any:
    """NumPy's integers are welcome, but cannot travel as they are."""
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


def _check_seconds(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, int | float) or not low <= value <= high:
        raise SettingsError(f"{name} must be a number of seconds from {low:g} to {high:g}, not {value!r}.")


def _as_data(sampler: Any) -> SamplerSpec | str | None:
    if sampler is None or isinstance(sampler, str):
        return sampler
    if (spec := sampler_spec(sampler) or indices_spec(sampler)) is None:
        raise SettingsError(
            f"A {type(sampler).__name__} cannot be sent, since no code crosses the network. Serve it with "
            'Pipeline(..., samplers={"mine": sampler}) and pass sampler="mine". Ranks need no DistributedSampler.'
        )
    return spec
