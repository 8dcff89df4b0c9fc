"""The ways that a batch's tensors reach their device."""

import warnings
from functools import cache
from typing import Any

import torch

from batchwire.delivery.buffers import Buffers
from batchwire.errors import SettingsError
from batchwire.wire.codec.arrays import Array
from batchwire.wire.codec.decode import Placed, Placement, decode_arrays
from batchwire.wire.codec.expansion import Compact, expand
from batchwire.wire.messages import Batch
from batchwire.wire.reader import LARGE_BYTES

_ALIGNMENT = 64

Staged = tuple[list[Any], Any]  # A batch's arrays, and the event that marks the end of their copy, if there is one.


class Delivery:
    """Delivery by a plain `.to`, or by nothing at all on the CPU."""

    ahead = False  # Whether it pays to stage the next batch before this one is handed over.

    def __init__(self, device: torch.device, pin: bool) -> None:
        self._device, self._pin = device, pin
        self._buffers = Buffers()
        self._placement = Placement(device, pin) if pin or device.type != "cpu" else None

    def allocate(self, size: int) -> Array | torch.Tensor:
        """Memory to receive a large array into. Runs on the reader's thread, and on the loop's to expand one."""
        return self._buffers.take(size)

    def stage(self, message: Batch) -> Staged:
        arrays = decode_arrays(message, self.allocate)
        if self._device.type != "cpu":
            arrays = [one.to(self._device) if isinstance(one, torch.Tensor) else one for one in arrays]
        elif self._pin:
            arrays = [one.pin_memory() if isinstance(one, torch.Tensor) else one for one in arrays]
        return arrays, None

    def claim(self, staged: Staged) -> list[Any]:
        return staged[0] if self._placement is None else Placed(staged[0], self._placement)


class PinnedDelivery(Delivery):
    """Delivery that receives large arrays straight into memory that is pinned for `gpu`."""

    def __init__(self, device: torch.device, pin: bool, gpu: torch.device) -> None:
        super().__init__(device, pin)
        self._gpu = gpu

    def allocate(self, size: int) -> Array | torch.Tensor:
        if not self._pin:
            return super().allocate(size)
        with torch.cuda.device(self._gpu):  # A new thread would otherwise set up a context on GPU 0.
            return _pinned(size)


class CudaDelivery(PinnedDelivery):
    """Delivery that copies on a side stream, while the step before is still computing.

    Neither end of a copy is reused too early. torch's allocator holds a pinned block back until the copies that read
    it have finished, and `record_stream` does the same for device memory that the training stream reads.

    Compact arrays are copied as they came, and expanded on the side stream too. What that needs in passing is
    allocated, used and freed on the one stream, whose own order protects it.
    """

    ahead = True

    def __init__(self, device: torch.device, pin: bool) -> None:
        super().__init__(device, pin, device)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def stage(self, message: Batch) -> Staged:
        arrays = decode_arrays(message, self._buffers.take, expand=False)
        compact = {place: one for place, one in enumerate(arrays) if isinstance(one, Compact)}
        tensors = {place: one for place, one in enumerate(arrays) if isinstance(one, torch.Tensor)}
        tensors |= {place: one.data for place, one in compact.items()}
        small = {place: one for place, one in tensors.items() if 0 < one.nbytes < LARGE_BYTES}
        with torch.cuda.stream(self._stream):
            if len(small) > 1:
                for place, moved in zip(small, self._copy_together(list(small.values())), strict=True):
                    # Views would keep each other alive, and share autograd's count of in-place edits.
                    arrays[place] = moved if place in compact else moved.clone()
                    del tensors[place]
            for place, one in tensors.items():
                arrays[place] = self._copy(one.pin_memory() if self._pin and one.nbytes else one)
            for place, (spec, _) in compact.items():
                arrays[place] = expand(spec, arrays[place])
            return arrays, self._stream.record_event()

    def _copy_together(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        spans, size = [], 0
        for one in tensors:
            spans.append(slice(size, size + one.nbytes))
            size += one.nbytes + -one.nbytes % _ALIGNMENT
        host = _pinned(size) if self._pin else torch.empty(size, dtype=torch.uint8, device="cpu")
        for span, one in zip(spans, tensors, strict=True):
            host[span].view(one.dtype).view(one.shape).copy_(one)
        joined = self._copy(host)
        return [joined[span].view(one.dtype).view(one.shape) for span, one in zip(spans, tensors, strict=True)]

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, non_blocking=True)

    def claim(self, staged: Staged) -> list[Any]:
        arrays, copied = staged
        training = torch.cuda.current_stream(self._device)
        training.wait_event(copied)
        for one in arrays:
            if isinstance(one, torch.Tensor):
                one.record_stream(training)
        return super().claim(staged)


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def parse_device(device: torch.device | str | int | None) -> torch.device:
    try:
        return torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise SettingsError(f"device={device!r} is not a torch device: {error}") from None


def choose_delivery(device: torch.device, pin_memory: bool | None) -> Delivery:
    """Call it on the training thread, whose current GPU is what a bare "cuda" means."""
    if device.type == "cuda":
        if not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
            raise SettingsError(f"device={str(device)!r}, but torch finds {torch.cuda.device_count()} CUDA devices.")
        index = torch.cuda.current_device() if device.index is None else device.index
        return CudaDelivery(torch.device("cuda", index), pin_memory is not False)
    if pin_memory and device.type == "cpu":
        if torch.cuda.is_available():
            return PinnedDelivery(device, True, torch.device("cuda", torch.cuda.current_device()))
        if _can_pin():
            return Delivery(device, True)
        warnings.warn("pin_memory=True, but there is no accelerator to pin memory for. Going on without.", stacklevel=4)
    return Delivery(device, False)


@cache
def _can_pin() -> bool:
    try:
        return torch.empty(1, device="cpu").pin_memory().device.type == "cpu"
    except RuntimeError:
        return False
