"""The iterable that a training loop sees."""

import os
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from batchwire.arguments import as_data, check_seconds, integer
from batchwire.delivery.batches import BatchInfo
from batchwire.delivery.devices import Delivery, choose_delivery, parse_device
from batchwire.errors import SettingsError
from batchwire.integrations.dataloader import DataLoaderAttributes, refuse_length
from batchwire.integrations.lightning import FitLoop, take_evaluation_length, without_fetching_ahead
from batchwire.loops import lightning_epochs, variants
from batchwire.loops.ahead import Before, save_before
from batchwire.loops.counted import CountedLoop
from batchwire.loops.epoch import EpochLoop
from batchwire.loops.seeds import follow_seed, keep_seed
from batchwire.loops.states import restore, save
from batchwire.progress import Count, Parameters, Progress
from batchwire.ranks import find_ranks
from batchwire.reporting import reporter
from batchwire.reporting.account import Account
from batchwire.reporting.launch import check_name
from batchwire.stats import Meter, Stats
from batchwire.streams.link import Link
from batchwire.streams.session import Session
from batchwire.transport.connection import connect
from batchwire.wire.codec.decode import build_batch
from batchwire.wire.messages import EpochLayout
from batchwire.wire.params import pack_params, to_text
from batchwire.wire.samplers import generator_seed
from batchwire.wire.settings import MAX_WORLD_SIZE, Cursor, Sampling, check_int


class RemoteLoader(DataLoaderAttributes):
    """An iterable of batches from a `batchwire serve` server. Each loop over it takes the next epoch.

    Nothing is sent until it is first used. `None` stands for the served default.

    Args:
        url: The server, such as "http://cpu-box:8470", or a list of identical servers to draw on at once.
        dataset: The name that it is served under.
        params: Arguments for the served function, as plain data. The server opens each with `--param`.
        batch_size: Samples per batch on each rank.
        shuffle: Shuffle anew each epoch.
        sampler: One of torch's `SequentialSampler`, `RandomSampler`, `SubsetRandomSampler` and
            `WeightedRandomSampler`; a list, range, array or tensor of indices, taken in order; "balanced"; or the
            name of one of the served pipeline's samplers.
        drop_last: Drop the final incomplete step.
        seed: Seeds the order and all augmentation. Default: the restored state's, else the generator's, else the served
            one, else that of Lightning's `seed_everything`, else 0.
        bucket: Batch samples of similar length together.
        max_tokens: The most padded tokens (rows x longest) in a batch. Only an explicit `batch_size` caps the rows.
        rank: Default: from Lightning's running trainer, else `torch.distributed`, else `RANK`, else 0.
        world_size: Default: from Lightning's running trainer, else `torch.distributed`, else `WORLD_SIZE`, else 1.
        even_batches: Repeat samples where nothing else gives every rank the same number of steps.
        steps_per_epoch: Make each loop exactly this long. Each goes on from the last, across the data's own epochs.
        device: Where tensors are delivered. Default: the CPU.
        pin_memory: Default: on for a CUDA device.
        prefetch: Batches to receive ahead. Default: as many as fit 64 MB, from 2 to 256.
        palette: Send floats that were made from 8-bit pixels as a byte each, losslessly. Default: while the link is
            the bottleneck.
        name: The job's name in the inspector. Default: the script's name and the launcher's job id.
        token: Default: `BATCHWIRE_TOKEN`.
        ca: A PEM file of the authority that signed the server's certificate. Default: `BATCHWIRE_CA`.
        timeout: Seconds of silence after which a connection counts as lost. A working server is never silent.
        retry_for: Seconds to keep reconnecting. A server that has never answered gets 5 at most.
    """

    _count: Count | None = None
    _params = Parameters()
    _has_moved = False  # To another variant, since len() was last asked.
    _is_offloaded = False  # Made by `@offload`, so the script has no `RemoteLoader(...)` to add an argument to.
    _divided_from: int | None = None  # The served batch size, of which `@offload` has made this rank's.
    _unset: frozenset[str] = frozenset()  # Which of "seed" and "epoch" neither the script nor a state has chosen.
    _is_seed_open = False  # The served seed is that of a DistributedSampler which a local run would not have.
    _generator: str | None = None  # The first loader of its offloaded call whose sampler has the same generator.
    _has_own_seed = False  # This process's, which other ranks may not share.
    _before: Before | None = None
    _job_name: str | None = None
    _account: Account | None = None

    def __init__(
        self,
        url: str | Sequence[str],
        dataset: str,
        *,
        params: Mapping[str, Any] | None = None,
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
        steps_per_epoch: int | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool | None = None,
        prefetch: int | None = None,
        palette: bool | None = None,
        name: str | None = None,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        timeout: float = 30,
        retry_for: float = 300,
    ) -> None:
        if not isinstance(dataset, str) or not dataset:
            raise SettingsError(f"dataset is the name that the server gives it, not {dataset!r:.80}.")
        self._rank, self._world_size, prefetch = integer(rank), integer(world_size), integer(prefetch)
        check_int("world_size", self._world_size, 1, MAX_WORLD_SIZE, optional=True)
        check_int("rank", self._rank, 0, (self._world_size or MAX_WORLD_SIZE) - 1, optional=True)
        check_int("prefetch", prefetch, 1, optional=True)
        check_int("steps_per_epoch", steps_per_epoch := integer(steps_per_epoch), 1, optional=True)
        if palette is not None and type(palette) is not bool:
            raise SettingsError(f"palette must be True, False or None, not {palette!r:.80}.")
        if name is not None:
            self._job_name = check_name(name)
        check_seconds("timeout", timeout, 0.1, 86_400)
        check_seconds("retry_for", retry_for, 0, float("inf"))
        self._sampling = Sampling(
            batch_size=integer(batch_size),
            shuffle=shuffle,
            sampler=as_data(sampler),
            drop_last=drop_last,
            seed=integer(seed),
            bucket=bucket,
            max_tokens=integer(max_tokens),
            even_batches=even_batches,
        )
        self._device, self._pin_memory = parse_device(device), pin_memory
        self._params = Parameters(pack_params({} if params is None else params))
        connections = connect(url, token=token, ca=ca, timeout=timeout)
        self._remote = Session(connections, dataset, retry_for, prefetch, to_text(self._params.given))
        self._remote.link = Link(palette, on_host=self._device.type != "cuda")
        self._progress = Progress(Cursor(seed=generator_seed(sampler) if seed is None else None))
        self._unset = frozenset({"epoch", "seed"} if seed is None and self._progress.base.seed is None else {"epoch"})
        self._count = None if steps_per_epoch is None else Count(steps_per_epoch)
        self._delivery: Delivery | None = None
        self._meter = Meter()
        self._running = 0
        self._steps: int | None = None  # Of this rank, in the latest loop's epoch.
        self._told: dict[int, int] = {}  # What len() first gave for a whole epoch, by world size.
        self._warned: set[str] = set()
        self.last: BatchInfo | None = None

    def __iter__(self) -> Generator[Any]:
        """The epoch binds at the first `next()`. Leaving the loop in any way ends its thread and its stream."""
        follow_seed(self)
        if self._count is None and self._remote.identity.streamed:
            return without_fetching_ahead(self._loop_from(None), lambda: self._progress.last)
        return self._loop_from(None)

    def __len__(self) -> int:
        """This rank's steps in the running epoch, or else in the next: those taken plus those left.

        A streamed dataset has none without `steps_per_epoch`, and raises `TypeError`.
        """
        steps = self._length()
        return refuse_length(self, "loader") if steps is None else steps

    def __bool__(self) -> bool:
        return self._length() != 0

    def set_epoch(self, epoch: int) -> None:
        """Names the next loop's epoch. A restored place is kept if it lies in that epoch."""
        check_int("epoch", epoch := integer(epoch), 0)
        (self._count or self._progress).named = epoch
        self._unset -= {"epoch"}

    def set_params(self, /, **changes: Any) -> None:
        """Changes arguments of the served function, from the next loop on. States keep the change."""
        variants.set_params(self, changes)
        if fit := FitLoop.starting(self):
            lightning_epochs.settle(self, fit)

    def state_dict(self, *, ahead: bool = False) -> dict[str, Any]:
        """What the loop has received so far. It is the same on every rank, and holds only primitive values.

        A loop that fetches one batch ahead passes `ahead=True`, which leaves the latest fetch out.
        """
        follow_seed(self)
        return save_before(self, self._before) if ahead and self._before else save(self)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Makes the next loop go on from a saved state. Raises `StateError` for one of other data or another order.

        With `strict=False` it goes on after changed code, changed weights or added data, and logs what changed.
        """
        if fit := FitLoop.between_epochs():
            lightning_epochs.restore_between(self, state, strict, fit)
        else:
            restore(self, state, strict)
        keep_seed(self)
        self._unset, self._before = frozenset(), None

    def peek(self, step: int = 0) -> Any:
        """One batch of the running epoch, or else of the next. It moves no cursor."""
        check_int("step", step := integer(step), 0)
        variants.follow_params(self)
        follow_seed(self)
        delivery, message = self._deliver(), (EpochLoop if self._count is None else CountedLoop)(self).peek(step)
        return build_batch(message, delivery.claim(delivery.stage(message)))

    def stats(self) -> Stats:
        """Time waited, throughput, and the bottleneck with what to change. Print it."""
        return self._meter.read(self._remote.sessions(), self._remote.link.forced)

    @property
    def batch_size(self) -> int | None:
        """The most samples in a batch, or `None` where a token budget or a batch sampler decides."""
        if self._sampling.batch_size is not None or self._sampling.max_tokens is not None:
            return self._sampling.batch_size
        served: int | None = self._info()["defaults"]["batch_size"]
        return served

    @property
    def label_names(self) -> list[str] | None:
        """The name of each label id, where the server knows them."""
        names: list[str] | None = self._info().get("label_names")
        return names

    def close(self) -> None:
        """Ends any running loop and the session. The state stays good, and a new loop opens a new session."""
        if self._account is not None:
            reporter.end(self._account)
        self._remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"RemoteLoader({self._remote.url!r}, {self._remote.dataset!r})"

    def __getstate__(self) -> dict[str, Any]:
        # Pickles of every release must open: keep these attributes' names, and give a new one a class-level default.
        own: dict[str, Any] = {"_progress": replace(self._progress), "_delivery": None, "_meter": Meter()}
        unset = frozenset() if self.last else self._unset  # A copy keeps its place, as a restored loader does.
        own |= {"_running": 0, "_before": None, "_unset": unset}
        kept = {name: value for name, value in vars(self).items() if name != "_account"}
        return {**kept, **own, "_told": dict(self._told), "_count": self._count and replace(self._count)}

    def _ranked(self) -> Sampling:
        rank, world_size = find_ranks(self._rank, self._world_size)
        return replace(self._sampling, rank=rank, world_size=world_size)

    def _info(self) -> dict[str, Any]:
        variants.follow_params(self)
        return self._remote.info()

    def _upcoming(self) -> EpochLayout:
        variants.follow_params(self)
        follow_seed(self)
        return self._remote.layout(self._ranked(), self._progress.upcoming())

    def _length(self) -> int | None:
        if self._count is not None:
            return self._count.steps
        if self._running and self._steps is not None:
            return self._steps
        if self._remote.identity.streamed or (layout := self._upcoming()).streamed:
            return None
        if self._has_moved:
            self._told, self._has_moved = {}, False
        if not layout.cursor.cut_step:
            self._told.setdefault(self._ranked().world_size, layout.steps)
        return layout.steps

    def _lightning_epoch(self, epoch: int, fit: FitLoop) -> None:
        lightning_epochs.begin(self, epoch, fit)

    def _deliver(self) -> Delivery:
        if self._delivery is None:
            self._delivery = choose_delivery(self._device, self._pin_memory)
        return self._delivery

    def _loop_from(self, step: int | None) -> Generator[Any]:
        """`step` is a count of batches to skip. It counts from the epoch's start, so it adds nothing to a state's."""
        variants.begin_loop(self)
        follow_seed(self)
        if self._params.changed or self._remote.identity.code:
            take_evaluation_length(self, self._length)
        yield from (EpochLoop if self._count is None else CountedLoop)(self).batches(step)
