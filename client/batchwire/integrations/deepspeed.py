"""What DeepSpeed needs of a loader under Accelerate. DeepSpeed is never imported.

Under Ulysses sequence parallelism every process loads batches of its own. An adapter around the loader gathers a
group's batches, and gives each process a slice of every one.
"""

from types import FrameType
from typing import Any

from batchwire.errors import SettingsError
from batchwire.integrations.callers import called_from
from batchwire.wire.settings import Batching

UNADAPTED = (
    "Ulysses is on, and these batches are not being split over its processes. Pass the loader to accelerator.prepare "
    "together with the model, and loop over what that returns."
)


def wants_a_dataloader(frame: FrameType) -> bool:
    """Whether this is where Accelerate takes an `auto` batch size from each `DataLoader`, and adapts it for Ulysses."""
    return frame.f_code.co_qualname.startswith("Accelerator._prepare_deepspeed")


def ulysses_size(state: dict[str, Any]) -> int:
    """`state` is Accelerate's."""
    config: Any = state.get("parallelism_config")
    return config.sp_size if getattr(config, "sp_backend", None) == "deepspeed" else 1


def tensor_parallel_size(state: dict[str, Any]) -> int:
    """DeepSpeed's own, which is in its configuration alone."""
    plugins = state.get("deepspeed_plugins")
    chosen = [one for one in plugins.values() if one.selected] if isinstance(plugins, dict) else [plugins]
    configs = [getattr(one, "deepspeed_config", {}) for one in chosen]
    return max([1, *(config.get("tensor_parallel", {}).get("autotp_size", 1) for config in configs)])


def is_adapted() -> bool:
    return called_from("sequence_parallel.ulysses_sp") is not None


def check_adapted(cut: Batching, even_batches: bool) -> None:
    """The adapter takes it for granted that all ranks have a batch at each step, with the same number of rows."""
    if cut.world_size == 1:
        raise SettingsError(
            "Ulysses gathers a batch from each process, and with world_size=1 all have the same, so each batch would "
            "be trained on several times. Leave rank= and world_size= out."
        )
    is_full = cut.drop_last or (cut.batch_size == 1 and even_batches)
    if cut.max_tokens is not None or not is_full:
        raise SettingsError(
            "Ulysses needs the same number of rows on every rank at each step, and this loader's may differ. "
            "Pass drop_last=True or batch_size=1, and leave max_tokens out."
        )
