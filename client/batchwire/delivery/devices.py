"""The ways that a batch's tensors reach their device."""

import warnings
from collections import deque
from functools import cache
from typing import Any

import torch

from batchwire.delivery.buffers import Buffers
from batchwire.delivery.pinned import PinnedStock, pinned
from batchwire.errors import SettingsError
from batchwire.wire.codec.arrays import Array
from batchwire.wire.codec.decode import Placed, Placement, decode_arrays
from batchwire.wire.codec.expansion import Compact, expand
from batchwire.wire.codec.palette_layout import PREFIX
from batchwire.wire.messages import Batch
from batchwire.wire.reader import LARGE_BYTES

_ALIGNMENT = 64
# How far the loop may run ahead of its GPU. Two steps keep it fed, and small batches, whose steps are short, get more.
_AHEAD_BATCHES = (2, 256)
_AHEAD_BYTES = 128 * 2**20

Staged = tuple[list[Any], Any]  # A batch's arrays, and the event that marks the end of their copy, if there is one.


class Delivery:
    """Delivery by a plain `.to`, or by nothing at all on the CPU."""

    ahead = False  # Whether it pays to stage the next batch before this one is handed over.

    def __init__(self, device: torch.device, pin: bool) -> None:
        self._device, self._pin = device, pin
        self._buffers = Buffers()
        self._placement = Placement(device, pin) if pin or device.type != "cpu" else None

    def allocate(self, size: int, is_tensor: bool) -> Array | torch.Tensor:
        """Memory to receive a large array into. Runs on the reader's thread."""
        return self._buffers.take(size)

    def keep_pace(self) -> None:
        """Waits until the device has room for another batch."""

    def _decode(self, message: Batch) -> list[Any]:
        return decode_arrays(message, self._buffers.take)

    def stage(self, message: Batch) -> Staged:
        arrays = self._decode(message)
        if self._device.type != "cpu":
            arrays = [one.to(self._device) if isinstance(one, torch.Tensor) else one for one in arrays]
        elif self._pin:
            arrays = [one.pin_memory() if isinstance(one, torch.Tensor) else one for one in arrays]
        return arrays, None

    def claim(self, staged: Staged) -> list[Any]:
        return staged[0] if self._placement is None else Placed(staged[0], self._placement)


class PinnedDelivery(Delivery):
    """Delivery that receives large tensors straight into pinned memory.

    NumPy arrays never get any. torch could not tell that a copy from a part of one was still running, and would hand
    the block out to be filled again.
    """

    def __init__(self, device: torch.device, pin: bool) -> None:
        super().__init__(device, pin)
        self._stock = PinnedStock()

    def allocate(self, size: int, is_tensor: bool) -> Array | torch.Tensor:
        block = self._stock.take(size) if is_tensor else None
        return self._buffers.take(size) if block is None else block

    def _decode(self, message: Batch) -> list[Any]:
        expands_numpy = any(spec[0] != "torch" and spec[3].startswith(PREFIX) for spec in message.arrays)
        arrays = decode_arrays(message, self._buffers.take if expands_numpy else pinned)
        self._restock(message)
        return arrays

    def _restock(self, message: Batch) -> None:
        """Pins a block for each large tensor of a message that has been decoded."""
        for spec, payload in zip(message.arrays, message.payloads, strict=True):
            if self._pin and spec[0] == "torch" and len(payload) >= LARGE_BYTES:
                self._stock.add(len(payload))
        message.payloads.clear()  # The reader still holds the message, and freeing a pinned block calls CUDA too.


class CudaDelivery(PinnedDelivery):
    """Delivery that copies on a side stream, while the step before is still computing.

    Neither end of a copy is reused too early. torch's allocator holds a pinned block back until the copies that read
    it have finished, and `record_stream` does the same for device memory that the training stream reads.

    Compact arrays are copied as they came, and expanded on the side stream too. What that needs in passing is
    allocated, used and freed on the one stream, whose own order protects it.

    Device memory is thus held until the GPU has done the step that used it. A loop that never synchronises would hold
    a batch for every step that it has queued, so `keep_pace` bounds those.
    """

    ahead = True

    def __init__(self, device: torch.device, pin: bool) -> None:
        super().__init__(device, pin)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._queued: deque[tuple[Any, int]] = deque()  # For each batch: an event where its step begins, and its bytes.
        self._queued_bytes = 0

    def keep_pace(self) -> None:
        least, most = _AHEAD_BATCHES
        while len(self._queued) > (least if self._queued_bytes > _AHEAD_BYTES else most):
            begun, size = self._queued.popleft()
            self._queued_bytes -= size
            begun.synchronize()

    def stage(self, message: Batch) -> Staged:
        arrays = decode_arrays(message, self._buffers.take, expand=False)
        compact = {place: one for place, one in enumerate(arrays) if isinstance(one, Compact)}
        tensors = {place: one for place, one in enumerate(arrays) if isinstance(one, torch.Tensor)}
        tensors |= {place: one.data for place, one in compact.items()}
        small = {place: one for place, one in tensors.items() if 0 < one.nbytes < LARGE_BYTES}
        # Leaving a stream of another GPU than the current one sets that one, which makes a context on it.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._restock(message)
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
        host = pinned(size) if self._pin else torch.empty(size, dtype=torch.uint8, device="cpu")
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
        size = 0
        for one in arrays:
            if isinstance(one, torch.Tensor):
                one.record_stream(training)
                size += one.nbytes
        self._queued.append((training.record_event(), size))
        self._queued_bytes += size
        return super().claim(staged)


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
            return PinnedDelivery(device, True)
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
