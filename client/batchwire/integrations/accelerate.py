"""The adapter for Accelerate. It does nothing until the user has made an `Accelerator`.

`accumulate` and `gather_for_metrics` find the running loader through `GradientState`. Accelerate's loaders repeat
samples until all ranks' batches have one size, and its `gather` rests on that. Ours do not, so `gather` is wrapped to
take tensors of unequal length while one of our loops is the running one. At all other times it is untouched.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from batchwire.errors import SettingsError
from batchwire.integrations import deepspeed
from batchwire.integrations.callers import called_from
from batchwire.integrations.schedulers import ScheduleWatch
from batchwire.wire.messages import Batch, EpochLayout
from batchwire.wire.settings import Batching


def _accelerator_state() -> dict[str, Any]:
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return getattr(state, "_shared_state", {})


def ranks_per_model() -> int:
    """How many processes must see the same batch, under tensor or context parallelism."""
    state = _accelerator_state()
    sharing: int = getattr(state.get("parallelism_config"), "non_data_parallel_size", 1)
    return max(sharing // deepspeed.ulysses_size(state), deepspeed.tensor_parallel_size(state))


class Prepared:
    """A base class that makes Accelerate's `prepare_data_loader` hand a loader back as it is."""

    _is_accelerate_prepared = True
    _was_sized_early: bool | None = None  # len() was read for several ranks before `prepare`. `None` until that call.

    @property
    def __class__(self) -> type:
        """`isinstance` reads this, and nothing else of a loader is touched by `prepare`."""
        caller = sys._getframe().f_back
        if caller is None or caller.f_globals.get("__name__") != "accelerate.accelerator":
            return type(self)
        if self._was_sized_early is None:
            self._was_sized_early = any(world_size > 1 for world_size in getattr(self, "_told", ()))
        return torch.utils.data.DataLoader if deepspeed.wants_a_dataloader(caller) else type(self)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        vars(object)["__class__"].__set__(self, kind)


class AccelerateLoop:
    """One running loop, as `GradientState` sees it."""

    def __init__(self, loader: Prepared, length: int | None, warn: Callable[[str, str], None]) -> None:
        self.end_of_dataloader = False
        self.remainder = 0  # The rows that `gather_for_metrics` keeps of the last step. 0 stands for all.
        self._unrepeated = 0  # Where each rank's batch is one draw: the ranks whose last is no repeat.
        self._processes: int = _accelerator_state().get("num_processes", 1)
        self._warn = warn
        self.schedule_watch = ScheduleWatch(self._processes, length, bool(loader._was_sized_early), warn)
        self._gradients = sys.modules["accelerate.state"].GradientState()
        self._gradients._add_dataloader(self)
        if self._processes > 1:
            _wrap_gather()

    @classmethod
    def join(cls, loader: Prepared, length: int | None, warn: Callable[[str, str], None]) -> "AccelerateLoop | None":
        """`length` is what `len()` gave the script, if it asked. `warn` takes a message and its topic."""
        return cls(loader, length, warn) if _accelerator_state() else None

    def check_ulysses(self, cut: Batching, even_batches: bool) -> None:
        if deepspeed.ulysses_size(_accelerator_state()) == 1:
            return
        if deepspeed.is_adapted():
            deepspeed.check_adapted(cut, even_batches)
        elif cut.world_size == self._processes and torch.is_grad_enabled() and not called_from("transformers.trainer"):
            self._warn(deepspeed.UNADAPTED, "ulysses")

    def begin(self, layout: EpochLayout, fewest_steps: Callable[[], int | None]) -> None:
        """For each of the data's epochs. `fewest_steps` asks the server, so it is called only at need."""
        self._layout, self._fewest_steps = layout, fewest_steps
        self._consumed, self._step = layout.cursor.consumed, layout.cursor.step

    def advance(self, batch: Batch, ends_loop: bool | None = None) -> None:
        """By default the loop ends with the epoch."""
        ends_epoch = batch.last or batch.step == self._layout.steps - 1
        self._step, self.end_of_dataloader = batch.step, ends_epoch if ends_loop is None else ends_loop
        draws, self._consumed = batch.consumed - self._consumed, batch.consumed
        cut, self.remainder, self._unrepeated = self._layout.cursor.cut, 0, 0
        if ends_epoch and cut is not None and cut.world_size == self._processes and not cut.drop_last:
            # Only the highest ranks repeat samples, so the repeats are the last rows of what is gathered.
            self.remainder = 0 if draws == (cut.batch_size or 0) * cut.world_size else draws
            self._unrepeated = self.remainder if cut.batch_size == 1 else 0

    def count_rows(self, rows: Callable[[], list[int]]) -> None:
        """`rows` gives each rank's in what is being gathered. One draw holds many in a dataset of whole batches."""
        if self._unrepeated:
            self.remainder = sum(rows()[: self._unrepeated])

    def leave(self) -> None:
        if self._gradients.initialized:  # The Trainer resets Accelerate's state whenever it makes its arguments.
            self._gradients._remove_dataloader(self)

    def check_all_ranks_are_here(self) -> None:
        if not self._layout.streamed and self._step != self._layout.epoch_steps - 1:
            return
        if (fewest := self._fewest_steps()) is None or fewest <= self._step:
            lack = "may have no last step" if fewest is None else f"have no step {self._step}"
            raise SettingsError(
                f"With even_batches=False some ranks {lack}, so gathering would wait for ever. "
                "Leave even_batches on: gather_for_metrics drops the repeated samples."
            )


@functools.cache
def _wrap_gather() -> None:
    # This name, rather than the method, since the Trainer binds the methods before any loop begins.
    module: Any = sys.modules["accelerate.accelerator"]
    plain, plain_object = module.gather, module.gather_object

    @functools.wraps(plain)
    def gather(tensor: Any) -> Any:
        loop = module.GradientState().active_dataloader
        if not isinstance(loop, AccelerateLoop):
            return plain(tensor)
        loop.check_all_ranks_are_here()
        return module.recursively_apply(functools.partial(_gather_rows, plain, loop), tensor, error_on_other_type=True)

    @functools.wraps(plain_object)
    def gather_object(object: Any) -> Any:
        if isinstance(loop := module.GradientState().active_dataloader, AccelerateLoop):
            loop.count_rows(lambda: plain_object([len([*object])]))
        return plain_object(object)

    module.gather, module.gather_object = gather, gather_object


def _gather_rows(
    gather: Callable[[torch.Tensor], torch.Tensor], loop: AccelerateLoop, tensor: torch.Tensor
) -> torch.Tensor:
    if not tensor.ndim:
        loop.count_rows(lambda: [1] * loop._processes)
        return gather(tensor)
    shapes = gather(torch.tensor([tensor.shape], device=tensor.device)).tolist()
    if any(shape[1:] != shapes[0][1:] for shape in shapes):
        raise SettingsError(
            f"The ranks' tensors have the shapes {shapes}, and may differ only in their first dimension. "
            "Call accelerator.pad_across_processes(tensor, dim=1) before gathering."
        )
    rows = [shape[0] for shape in shapes]
    loop.count_rows(lambda: rows)
    if min(rows) == (most := max(rows)):
        return gather(tensor)
    padded = torch.cat([tensor, tensor.new_zeros(most - len(tensor), *tensor.shape[1:])])
    return torch.cat([part[:count] for part, count in zip(gather(padded).chunk(len(rows)), rows, strict=True)])
