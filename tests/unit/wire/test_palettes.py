"""The `palette` encoding gives back every bit, whatever its encoder has met before."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import batchwire
from batchwire import ProtocolError
from batchwire.delivery.devices import Delivery
from batchwire.wire.codec import expansion, palettes
from batchwire.wire.codec.arrays import decode_array, encode_tensor, measure
from batchwire.wire.codec.decode import build_batch, decode_arrays
from batchwire.wire.codec.palettes import Palettes
from batchwire.wire.frames import ENCODINGS
from batchwire.wire.messages import parse_batch
from tests.support import assert_same
from tests.support.apps.pixels import mixed_up, normalised
from tests.support.codec import frame_bytes, random_bits, reader_of

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def message_of(batch, encoder=None):
    return parse_batch(reader_of(frame_bytes(batch, ENCODINGS, palettes=encoder or Palettes())).read())


def through(batch, encoder=None):
    """Checks that it arrives exactly. Returns what arrived, and the encoding of each array."""
    message, delivery = message_of(batch, encoder), Delivery(torch.device("cpu"), False)
    got = build_batch(message, delivery.claim(delivery.stage(message)))
    assert_same(got, batch)
    return got, [spec[3] for spec in message.arrays]


def padded(images):
    return torch.nn.functional.pad(images, (0, 30, 0, 11))


def erased(images):
    images[-1, :, 10:30, 5:40] = 0
    return images


FORMS = {
    "planes": lambda: normalised(3, 3, 224, 200),
    "small planes": lambda: normalised(99, 3, 32, 32),
    "NHWC": lambda: normalised(5, 3, 96, 90).permute(0, 2, 3, 1).contiguous(),
    "channels last": lambda: normalised(5, 3, 96, 90).contiguous(memory_format=torch.channels_last),
    "video": lambda: normalised(2, 4, 3, 64, 64),
    "video by channel": lambda: normalised(2, 4, 3, 64, 64).transpose(1, 2),
    "grey": lambda: normalised(64, 3, 28, 28)[:, :1],
    "list": lambda: [normalised(3, 150 + side, 170 - side, seed=side) for side in range(20)],
    "padded": lambda: padded(normalised(4, 3, 100, 100)),
    "erased": lambda: erased(normalised(4, 3, 100, 100)),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_images_take_about_a_byte_a_value(form, dtype):
    images = FORMS[form]()
    batch = [one.to(dtype) for one in images] if form == "list" else [images.to(dtype)]
    got, encodings = through(batch)
    assert all(one.startswith("palette-") for one in encodings)
    assert message_of(batch).size < 1.15 * sum(one.numel() for one in batch)
    assert got[0].is_contiguous(memory_format=torch.channels_last) == (form == "channels last") or form == "grey"


@batchwire.register
class Scan(torch.Tensor):
    pass


@batchwire.register
class Holder:
    """A class with its own `to` keeps its tensors on the host until it is built."""

    def __init__(self, images):
        self.images = images

    def to(self, device):
        return self

    def __eq__(self, other):
        assert_same(self.images, other.images)
        return True


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_arrays_within_other_types(dtype):
    images = normalised(2, 3, 64, 64).to(dtype)
    batch = {"scan": images.as_subclass(Scan), "held": Holder(images), "numpy": images.float().numpy(), "id": 1}
    assert [one[:8] for one in through(batch)[1]] == ["palette-"] * 3


@settings(max_examples=30)
@given(st.sampled_from(FLOATS), st.lists(st.integers(0, 2**20), min_size=1, max_size=4))
def test_any_bits_after_any_history(dtype, seeds):
    """Tables of NaNs, zeros of both signs and any other bits, with strays one bit away from an entry."""
    encoder, bits = Palettes(), BITS[dtype.itemsize]
    special = torch.tensor([0.0, -0.0, float("inf"), float("nan")], dtype=dtype).view(bits)
    for seed in seeds:
        chance = np.random.default_rng(seed)
        entries = torch.cat(
            [special, special[3:] + torch.arange(1, 5, dtype=bits), random_bits(bits, (392,), seed % 2)]
        )
        tables = entries[: chance.choice([2, 100, 256, 257, 400])] ^ torch.arange(3, dtype=bits)[:, None]
        values = tables.gather(1, torch.from_numpy(chance.integers(tables.shape[1], size=(3, 6000))))
        strays = chance.integers(values.numel(), size=chance.choice([0, 1, 500, 5000]))
        flips = (1 << chance.integers(8 * dtype.itemsize, size=len(strays))).astype(values.numpy().dtype)
        values.view(-1)[strays] ^= torch.from_numpy(flips)
        encodings = through(values.view(dtype).movedim(0, seed % 3 - 1), encoder)[1]
        assert encodings != ["raw"] or tables.shape[1] > 256 or len(strays) > 500


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_pattern_among_pixels(dtype):
    images = normalised(16, 3, 224, 224).to(dtype)
    images.view(torch.int16)[5:7, 1].reshape(2, -1)[:, : 2**15] = torch.arange(2**16).to(torch.int16).view(2, -1)
    assert through(images)[1] != ["raw"]


def test_entries_that_share_a_slot_are_never_confused(monkeypatch):
    monkeypatch.setattr(palettes, "_MULTIPLIERS", 1)  # So neighbours share their top bits.
    values = torch.ones(20_000)
    values[::100] += torch.finfo().eps
    values[5::100] += 2 * torch.finfo().eps
    assert through(values)[1] == ["raw"]


@pytest.fixture
def searches(monkeypatch):
    made, find = [], palettes._find_tables
    monkeypatch.setattr(palettes, "_find_tables", lambda bits: made.append(bits.shape) or find(bits))
    return made


def test_tables_are_found_once_and_again_when_the_data_changes(searches):
    encoder = Palettes()
    for seed in range(6):
        images = normalised(2, 3, 90 + seed, 90, seed=seed)
        assert through((images, images * 2), encoder)[1] == ["palette-1-0"] * 2
    assert len(searches) == 2


def test_a_value_that_the_sample_missed_joins_its_table():
    encoder, values = Palettes(), torch.zeros(10**6)
    values[1] = 7
    assert [through(values, encoder)[1] for _ in range(2)] == [["palette-all-1"], ["palette-all-0"]]


def test_misses_are_seldom_tried_again_and_yet_a_fit_is_found(searches):
    encoder, images = Palettes(), normalised(2, 3, 64, 64)
    noisy = mixed_up(list(images))
    assert {through(noisy, encoder)[1][0] for _ in range(200)} == {"raw"}
    assert len(searches) < 20
    assert encoder.failing
    assert [through(images, encoder)[1] for _ in range(34)][-1] != ["raw"]
    assert [through(one, encoder)[1] == ["raw"] for one in (noisy, noisy, images) * 3] == [True, True, False] * 3


def test_other_arrays_keep_their_bytes():
    batch = [torch.zeros(100), torch.zeros(10**5, dtype=torch.uint8), torch.arange(10**4), torch.randn(4, 10**4)]
    assert frame_bytes(batch, ENCODINGS, palettes=Palettes()) == frame_bytes(batch, ENCODINGS)


@pytest.mark.parametrize("block", [1000, 2**22])
@pytest.mark.parametrize("form", ["planes", "small planes", "NHWC", "padded"])
def test_blocks_of_any_size_expand_alike(monkeypatch, form, block):
    monkeypatch.setattr(expansion, "_CPU_BLOCK", block)
    through(FORMS[form]())


def test_an_expanded_tensor_is_no_view_since_a_raw_one_is_none():
    """Else a loop that has run for a while would begin to fail once the link is found slow."""
    images, _ = through(normalised(2, 3, 64, 64))
    spec, data = encode_tensor(torch.arange(200).view(2, 100), True, True)
    for tensor in (images, expansion.expand(spec, expansion.checked_bytes(spec, bytearray(data)))):
        assert tensor.detach_() is tensor  # torch refuses that for a view.


def test_torch_expands_integers_and_masks_as_numpy_does():
    ramp, found = torch.arange(200), set()
    mask = ramp < torch.tensor([[0], [7], [200]])
    integers = [ramp + low for low in (56, -128, 2**16 - 200, -(2**15), 2**31 - 200, -(2**31))]
    for tensor in [*integers, mask, mask.long(), mask.flip(1), mask.flip(1).long()]:
        spec, data = encode_tensor(tensor, True, True)
        found.add(spec[3])
        assert_same(expansion.expand(spec, expansion.checked_bytes(spec, bytearray(data))), tensor)
        assert_same(decode_array(spec, bytearray(data)), tensor)
    assert len(found) == 7


@pytest.mark.parametrize(
    ("dtype", "shape", "encoding"),
    [
        ("int32", [3, 9000], "palette-0-0"),
        ("float32", [3, 9000], "palette-2-0"),
        ("float32", [3, 9000], "palette-1-0"),
        ("float32", [3, 9000], "palette-0-27000"),
        ("float32", [3, 9000], "palette-0--1"),
        ("float32", [3, 0], "palette-0-0"),
    ],
)
def test_a_spec_that_makes_no_sense_is_refused(dtype, shape, encoding):
    with pytest.raises(ProtocolError, match="cannot build"):
        measure(["torch", dtype, shape, encoding])


@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize("batch", [FORMS["padded"](), torch.ones(4, 50, dtype=torch.bool)], ids=["patch", "mask"])
def test_a_position_out_of_range_never_reaches_a_device(batch, expand):
    message = message_of(batch)
    memoryview(message.payloads[0])[-4:] = (10**6).to_bytes(4, "little")
    with pytest.raises(ProtocolError, match="cannot build"):
        decode_arrays(message, expand=expand)
