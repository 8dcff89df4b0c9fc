"""The warnings that a loop gives."""

import sys
import warnings
from typing import TYPE_CHECKING

from batchwire.streams.session import Session
from batchwire.wire.messages import EpochLayout
from batchwire.wire.settings import SamplerSpec

if TYPE_CHECKING:
    from batchwire.loader import RemoteLoader

REPEATED = (
    "The last step has too few samples for every rank, so this rank repeats some; loader.last.repeated counts them. "
    "Pass even_batches=False to evaluate each sample exactly once, or drop_last=True. "
    "Accelerate's gather_for_metrics and the Hugging Face Trainer leave the repeats out by themselves."
)
REPEATED_IN_COUNT = (
    "The last step of the data's epoch has too few samples for every rank, so this rank repeats some; "
    "loader.last.repeated counts them. Pass drop_last=True to leave that step out."
)
_OTHERS = ("batchwire.", "torch.utils.data.")  # The second lies between after `skip_first_batches`.


def warn_once(loader: "RemoteLoader", message: str, topic: str = "") -> None:
    if (topic or message) not in loader._warned:
        loader._warned.add(topic or message)
        warn(message)


def warn_of_leaving(epoch: int, step: int, following: int) -> None:
    warn(
        f"Epoch {epoch} was left at step {step}, so this loop takes epoch {following}. If other ranks did not leave "
        "it too, they are now on different epochs. Call set_epoch before each loop, or use peek() to look at a batch."
    )


def check_length(loader: "RemoteLoader", layout: EpochLayout, told: int | None) -> None:
    if told not in (None, layout.steps) and not layout.cursor.cut_step:
        warn_once(
            loader,
            f"Epoch {layout.cursor.epoch} has {layout.steps} steps, and len() first gave {told}. "
            "Code that reads len() once, as the Hugging Face Trainer does, cuts longer epochs short. "
            "A fixed batch_size, or a sampler without replacement, keeps it constant.",
            "length",
        )


def check_mix(loader: "RemoteLoader") -> None:
    """Indices in order, and weights for each sample, say exactly what is wanted. The other samplers do not."""
    spec = loader._sampling.sampler
    is_uniform = isinstance(spec, SamplerSpec) and spec.kind != "weighted" and not spec.lists_indices
    if is_uniform and (weights := loader._remote.info().get("mix_weights")):
        warn_once(
            loader,
            f"{loader._remote.dataset!r} is a mix, and this sampler ignores its weights, {weights}: it draws from "
            "the parts joined end to end. Leave sampler out, and pass shuffle=, to draw by the weights. To "
            "choose the samples yourself, pass a list or range of indices, or a WeightedRandomSampler.",
            "mix",
        )


def check_divided(loader: "RemoteLoader", moved: Session) -> None:
    """For a loader that goes to another variant, with the batch size that its function gave a rank in the first."""
    if (was := loader._divided_from) and (now := moved.info()["defaults"]["batch_size"]) != was:
        warn(
            f"The batch size of {moved.dataset!r} in a world of one has gone from {was} to {now}, and this rank's "
            f"stays {loader._sampling.batch_size}. Call the offloaded function again, to have the new one divided."
        )


def warn(message: str) -> None:
    """At the line of the user's loop."""
    level = 1
    while (frame := sys._getframe(level - 1)).f_back and frame.f_globals.get("__name__", "").startswith(_OTHERS):
        level += 1
    warnings.warn(message, stacklevel=level)
