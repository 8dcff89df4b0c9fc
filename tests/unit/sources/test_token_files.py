import gzip
import io
import os
import pickle
import re
import struct

import numpy as np
import pytest
import torch

from batchwire.errors import SettingsError
from batchwire_server import mix
from tests.support.files import load, word_piece, write

# As in text, low ids are the common ones.
IDS = np.minimum(np.random.default_rng(0).zipf(1.2, 4100) * 7919 % 50257, 50256)
WIDE = np.where(IDS % 3, IDS, IDS + 70_000)
CHARACTERS = IDS % 65


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + ids.astype(dtype).tobytes()


def megatron_index(lengths, code, width):
    lengths = np.array(lengths, "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * width
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    return head + lengths.tobytes() + offsets.tobytes() + np.arange(len(lengths) + 1, dtype="<i8").tobytes()


def tokens(folder, name, content=None, pack=64, **options):
    content = content.tobytes() if isinstance(content, np.ndarray) else content
    return load(folder, name, content, format="tokens", pack=pack, **options)


def served(pipeline):
    return np.concatenate([pipeline.dataset[index]["input_ids"] for index in range(len(pipeline.dataset))]).tolist()


def test_rows_are_consecutive_with_no_copy_and_the_tail_is_named(tmp_path, caplog):
    pipeline = pickle.loads(pickle.dumps(tokens(tmp_path, "train.bin", IDS.astype("<u2"), 1024, dtype="uint16")))
    assert served(pipeline) == IDS[:4096].tolist()
    assert "4 tokens fill no row, and are left out: the last 4 of train.bin." in caplog.text
    assert os.listdir(tmp_path) == ["train.bin"]


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_batch_is_the_one_that_packing_gives(tmp_path, has_tokenizer):
    options = {"tokenizer": word_piece(tmp_path)} if has_tokenizer else {}
    documents = [[4, 5, 6, 7], [8, 9]] if has_tokenizer else [[4, 5, 6, 7, 10, 8, 9, 10]]
    packed = load(tmp_path, "a.jsonl", [{"ids": ids} for ids in documents], tokens="ids", pack=8, **options)
    flat = tokens(tmp_path, "a.bin", np.array([4, 5, 6, 7, 10, 8, 9, 10], "<u2"), 8, dtype="uint16", **options)
    ours, theirs = (one.collate_fn([one.dataset[0]]) for one in (flat, packed))
    torch.testing.assert_close(ours, theirs)
    assert len(mix({"flat": flat, "packed": packed}, {"flat": 1, "packed": 1}).dataset) == 2


def test_shards_come_by_number_and_no_row_spans_two(tmp_path, caplog):
    for number, ids in {10: IDS[200:270], 2: IDS[:130], 3: IDS[:0]}.items():
        write(tmp_path, f"all/train_{number}.bin", ids.astype("<u2").tobytes())
    write(tmp_path, "all/meta.pkl", pickle.dumps({}))
    for source in ("all/train_*.bin", "all"):
        assert served(tokens(tmp_path, source, dtype="uint16")) == [*IDS[:128], *IDS[200:264]]
    assert "8 tokens fill no row, and are left out: the last 2 of train_2.bin, the last 6 of train_10" in caplog.text
    write(tmp_path, "all/val.bin", IDS.astype("<u2").tobytes())
    tokens(tmp_path, "all/*.bin", dtype="uint16")
    assert "serves several splits as one" in caplog.text


DECLARED = {
    "flat.npy": (npy(IDS.astype("u2")), IDS),
    "big-endian.npy": (npy(WIDE.astype(">i4")), WIDE),
    "rows.npy": (npy(IDS[:4096].reshape(-1, 64)), IDS),
    "one-row.npy": (npy(IDS[None]), IDS),
    "npy.bin": (npy(IDS), IDS),
    "gpt2.bin": (llm_c(IDS), IDS),
    "llama.bin": (llm_c(WIDE, 20240801, 7, "<u4"), WIDE),
    "lit.bin": (b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(IDS)) + IDS.astype("<u2").tobytes(), IDS),
    "megatron.bin": (WIDE.astype("<i4").tobytes(), WIDE),
}


@pytest.mark.parametrize("name", DECLARED)
def test_a_header_gives_the_type_and_is_never_served(tmp_path, name):
    content, ids = DECLARED[name]
    write(tmp_path, "megatron.idx", megatron_index([4000, 100], code=4, width=4))
    assert served(tokens(tmp_path, name, content)) == ids[:4096].tolist()
    with pytest.raises(SettingsError, match=r"not uint8\. Leave out --dtype"):
        tokens(tmp_path, name, dtype="uint8")
    with pytest.raises(SettingsError, match="cut short"):
        tokens(tmp_path, name, content[:-8])


@pytest.mark.parametrize("ids", [IDS, WIDE, CHARACTERS], ids=["gpt2", "llama", "characters"])
@pytest.mark.parametrize("written", ["uint16", "uint32", "int64"])
@pytest.mark.parametrize("given", ["uint16", "uint32", "int64"])
def test_a_wrong_dtype_is_refused_and_the_advised_one_works(tmp_path, ids, written, given):
    ids = ids.astype(written)
    if given != written:
        with pytest.raises(SettingsError) as refusal:
            tokens(tmp_path, "a.bin", ids, dtype=given)
        given = re.search(r"Set --dtype (\w+)", str(refusal.value))[1]
    # Dolma's .npy files have no header either.
    assert served(tokens(tmp_path, "a.npy", ids, dtype=given)) == ids[:4096].tolist()


def test_ids_that_look_wrong_are_served_from_an_npy_file(tmp_path):
    ids = np.tile(np.array([9, 0], "u2"), 32)
    with pytest.raises(SettingsError, match=r"save the ids with numpy\.save"):
        tokens(tmp_path, "a.bin", ids, dtype="uint16")
    assert served(tokens(tmp_path, "a.npy", npy(ids))) == ids.tolist()


def test_bytes_are_ids_but_halves_of_ids_get_a_warning(tmp_path, caplog):
    text = b"It was the best of times, it was the worst of times. " * 128
    assert served(tokens(tmp_path, "a.bin", text, dtype="uint8")) == list(text)
    assert not caplog.text
    tokens(tmp_path, "a.bin", np.minimum(IDS, IDS[::-1] % 3000).astype("<u2"), dtype="uint8")
    assert "Check --dtype uint8" in caplog.text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (IDS.astype("<u2"), {"dtype": None}, "Set --dtype"),
        (IDS.astype("<u2"), {"pack": None}, "--pack 1024"),
        (IDS.astype("<u2"), {"pack": 5000}, "at most 4,100. Lower --pack"),
        (IDS.astype("<u2"), {"text": "a"}, "no use for --text"),
        (IDS.astype("<u2"), {"stream": True}, "no use for --stream"),
        (IDS.astype("<u2").tobytes()[:-1], {}, "no whole number of uint16 ids"),
        (IDS.astype("<u2"), {"dtype": "int16"}, "Set --dtype uint16"),
        (IDS.astype("<f4"), {"dtype": "uint32"}, "no vocabulary has"),
        (b"", {}, "at most 0"),
        ("464 2068 7586 21831\n" * 20, {}, "is text"),
        *((("caf\u00e9 au lait\r\n" * 20).encode(name), {}, "is text") for name in ("utf-8", "cp1252", "utf-16")),
        (gzip.compress(IDS.tobytes()), {}, "Unpack it"),
        (pickle.dumps(IDS), {}, "is a pickle"),
        (b"PK\x03\x04" + bytes(200), {}, "torch.save"),
        (megatron_index([5], 8, 2), {}, "Megatron's index"),
        (llm_c(IDS, 20240522), {}, "no run of tokens"),
        (npy(IDS.astype("f4")), {}, "holds float32"),
        (npy(IDS)[:40], {}, "damaged NumPy header"),
        (npy(IDS.reshape(-1, 100)), {"dtype": None}, "--pack 100,"),
        (npy(IDS.reshape(-1, 100).T), {}, "Fortran"),
    ],
    ids=range(22),
)
def test_refusals_name_the_cause(tmp_path, content, options, message):
    with pytest.raises(SettingsError, match=message):
        tokens(tmp_path, "a.bin", content, **{"dtype": "uint16", **options})


@pytest.mark.parametrize(("name", "content"), [("a.bin", llm_c(IDS)), ("a.npy", npy(IDS))], ids=["bin", "npy"])
def test_the_format_is_never_guessed_but_is_advised(tmp_path, name, content):
    with pytest.raises(SettingsError, match="set --format tokens"):
        load(tmp_path, name, content, pack=64)
    assert served(tokens(tmp_path, name)) == IDS[:4096].tolist()


def test_start_up_reads_only_a_few_pieces_and_each_row_checks_its_own_ids(tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        file.seek(2**20)
        file.write(struct.pack("<H", 11))
        file.truncate(2**38)  # A hole, which would take minutes to read.
    dataset = tokens(tmp_path, "a.bin", pack=1024, dtype="uint16", tokenizer=word_piece(tmp_path)).dataset
    assert (len(dataset), dataset[-1]["input_ids"].any()) == (2**27, False)
    with pytest.raises(SettingsError, match="the id 11, in the row from token 524,288, and ids go from 0 to 10"):
        dataset[512]


def test_a_file_that_is_written_again_is_not_served(tmp_path):
    dataset = tokens(tmp_path, "a.bin", IDS.astype("<u2"), dtype="uint16").dataset
    dataset[0]
    write(tmp_path, "a.bin", b"")
    with pytest.raises(SettingsError, match="changed since the server started"):
        dataset[1]


def test_the_fingerprint_follows_the_rows_and_not_the_file(tmp_path):
    first = tokens(tmp_path, "a.bin", IDS.astype("<u2"), dtype="uint16").fingerprint
    assert tokens(tmp_path, "moved/b.bin", llm_c(IDS)).fingerprint == first
    assert tokens(tmp_path, "b.bin", llm_c(IDS[::-1])).fingerprint != first
    assert tokens(tmp_path, "a.bin", pack=32, dtype="uint16").fingerprint != first


def test_padding_at_the_end_of_a_file_gets_a_warning(tmp_path, caplog):
    ids = np.concatenate([np.arange(3, 515), np.full(512, 2)]).astype("<u2")
    load(tmp_path, "a.bin", ids.tobytes(), dtype="uint16", pack=64)
    assert "ends in a long run of the id 2" in caplog.text
