"""The evaluation loss of batches that differ in size."""

from collections.abc import Callable
from typing import Any

import torch


class TokenMean:
    """`average_tokens_across_devices` for one evaluation.

    The Trainer divides each rank's summed loss by the mean of all ranks' tokens, and takes the mean of that. It is the
    mean by token only if ranks weigh the same and none repeats a sample. So here each rank divides by its own tokens,
    and the ranks' losses are then weighted by those.
    """

    def __init__(self, args: Any, accelerator: Any) -> None:
        self._args, self._accelerator = args, accelerator
        self._tokens: Any = None

    def count(self, count: Callable[[], Any]) -> Any:
        """In place of the Trainer's own `count` of all ranks' tokens."""
        self._args.average_tokens_across_devices = False
        try:
            self._tokens = count()
        finally:
            self._args.average_tokens_across_devices = True
        return None if self._tokens is None else self._tokens * self._args.world_size

    def of_step(self, loss: torch.Tensor, is_repeat: bool) -> torch.Tensor:
        """The loss of all ranks' batches together. One that counted no tokens is left as it is."""
        tokens, self._tokens = self._tokens, None
        if tokens is None:
            return loss
        weight = torch.as_tensor(tokens, device=loss.device).float().mean() * (not is_repeat)
        own = torch.stack([torch.where(weight > 0, loss.float() * weight, 0.0), weight])
        total, weights = self._accelerator.gather(own[None]).sum(0)
        mean: torch.Tensor = total / weights
        return mean


def weighted(loss: torch.Tensor, samples: int) -> torch.Tensor:
    """The Trainer's loop repeats each loss `eval_batch_size` times. This one repeats once for each sample."""
    per_sample, loss = loss.repeat(samples), loss.detach()
    vars(loss)["repeat"] = lambda _: per_sample
    return loss
