"""Delivery to a device. The tests marked `cuda` need a GPU; one runs the same code on the CPU with mock streams."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from batchwire.delivery import devices
from batchwire.wire.codec.decode import build_batch
from batchwire.wire.codec.palettes import Palettes
from batchwire.wire.frames import ENCODINGS
from batchwire.wire.messages import parse_batch
from batchwire.wire.reader import LARGE_BYTES
from tests.support import assert_same
from tests.support.apps.numbered import STEPS, numbered
from tests.support.apps.pixels import normalised
from tests.support.codec import DTYPES, frame_bytes, random_bits, reader_of


def images(side):
    return random_bits(torch.float32, (2, side, side, 3)).movedim(-1, 1)


def assorted():
    return {
        "small": [random_bits(dtype, shape) for dtype in DTYPES for shape in [(), (3,), (4, 0), (5, 7)]],
        "large": [random_bits(dtype, (LARGE_BYTES + 1,)) for dtype in (torch.uint8, torch.bfloat16, torch.int64)],
        "narrowed": torch.arange(2 * LARGE_BYTES) % 1000,
        "mask": (torch.arange(100) < torch.arange(8)[:, None]).long(),
        "compact": [
            *[torch.arange(200) + low for low in (0, -100, 60_000, -1000, -(2**31))],
            (torch.arange(100) >= torch.arange(8)[:, None]),
            *[normalised(3, 64, 64).to(dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)],
            torch.nn.functional.pad(normalised(4, 3, 150, 150), (0, 9)),
        ],
        "packed": pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False),
        "channels last": [images(4), images(128)],
        "arrays": [np.arange(3), np.arange(LARGE_BYTES, dtype=np.float32)],
    }


def tensors_of(batch):
    packed = batch["packed"]
    compact = [*batch["compact"], batch["narrowed"], batch["mask"]]
    return [*batch["small"], *batch["large"], *compact, packed.data, packed.sorted_indices]


def delivered(batch, delivery):
    frame = reader_of(frame_bytes(batch, ENCODINGS, palettes=Palettes()), allocate=delivery.allocate).read()
    return build_batch(message := parse_batch(frame), delivery.claim(delivery.stage(message)))


@pytest.mark.parametrize("pin", [False, True])
def test_the_cuda_path_on_the_cpu_with_mock_streams(monkeypatch, pin):
    """Shows that the bytes are laid out right and the streams are told in the right order, and no more."""
    log, side, training = [], mock.Mock(), mock.Mock()
    side.record_event.side_effect = lambda: log.append("event") or "the event"
    training.wait_event.side_effect = lambda event: log.append(f"wait for {event}")

    @contextmanager
    def on_stream(stream):
        assert stream is side
        log.append("side stream")
        yield

    recorded = {}
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: side)
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: training)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: recorded.update({id(self): stream}))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    monkeypatch.setattr(devices, "_pinned", lambda size: torch.empty(size, dtype=torch.uint8))
    delivery, copied = devices.CudaDelivery(torch.device("cpu"), pin), []
    monkeypatch.setattr(delivery, "_copy", lambda tensor: copied.append(tensor.nbytes) or tensor.clone())
    compact = {name: assorted()[name] for name in ("compact", "narrowed", "mask")}
    assert_same(delivered(compact, delivery), compact)
    assert sum(copied) < sum(one.nbytes for one in [*compact["compact"], compact["narrowed"]]) / 3
    log.clear()
    batch = delivered(assorted(), delivery)
    assert_same(batch, assorted())
    assert log == ["side stream", "event", "wait for the event"]
    assert all(recorded[id(one)] is training for one in tensors_of(batch))
    assert all(one.untyped_storage().nbytes() == one.nbytes for one in [*batch["small"], *batch["compact"]])
    assert [one.stride() for one in batch["channels last"]] == [images(4).stride(), images(128).stride()]


@pytest.mark.cuda
@pytest.mark.parametrize("pin_memory", [None, False])
def test_every_tensor_reaches_the_gpu_exactly(pin_memory):
    batch = delivered(assorted(), devices.choose_delivery(torch.device("cuda"), pin_memory))
    assert_same(batch, assorted())
    assert all(one.is_cuda for one in tensors_of(batch))
    assert batch["packed"].batch_sizes.is_cpu


@pytest.mark.cuda
def test_expansion_on_the_gpu_needs_little_memory_in_passing():
    images, delivery = normalised(128, 3, 224, 224), devices.choose_delivery(torch.device("cuda"), None)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert_same(delivered(images, delivery), images)
    assert torch.cuda.max_memory_allocated() - before < 1.25 * images.nbytes + 40 * 2**20


@pytest.mark.cuda
def test_pin_memory_on_the_cpu_gives_pinned_tensors():
    batch = delivered(assorted(), devices.choose_delivery(torch.device("cpu"), True))
    assert_same(batch, assorted())
    assert all(one.is_cpu and one.is_pinned() for one in tensors_of(batch) if one.numel())


@pytest.mark.cuda
def test_a_slow_copy_is_waited_for_and_its_pinned_source_is_not_reused():
    delivery, sums = devices.choose_delivery(torch.device("cuda"), None), []
    for step in range(STEPS):
        with torch.cuda.stream(delivery._stream):
            torch.cuda._sleep(50_000_000)
        sums.append(torch.stack([one.sum(dtype=torch.float64) for one in delivered(numbered([step]), delivery)]))
    assert [one.tolist() for one in sums] == [[step * 2**19, step * 200, step * 3] for step in range(STEPS)]
