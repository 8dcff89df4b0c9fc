import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire.errors import SettingsError
from batchwire_server.transforms.packed_rows import PackedRows, collate_packed, lay_out


def pack(documents, row_length, **options):
    lengths = [len(document["input_ids"] if isinstance(document, dict) else document) for document in documents]
    return PackedRows(documents, np.array(lengths), row_length, **options)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=60), st.integers(2, 32), st.sampled_from([None, -2]))
def test_every_token_comes_once_and_only_long_documents_are_split(lengths, row_length, separator):
    documents = [list(range(100 * index, 100 * index + length)) for index, length in enumerate(lengths)]
    rows = pack(documents, row_length, pad_value=-1, separator=separator)
    found, used = [], []
    for row in rows.__getitems__(range(len(rows))):
        assert {len(values) for values in row.values()} == {row_length}
        used.append(np.count_nonzero(row["input_ids"] != -1))
        starts = np.flatnonzero(row["position_ids"] == 0)[1:]
        parts = [np.split(row[name], starts) for name in ("input_ids", "position_ids", "labels")]
        for ids, positions, labels in zip(*parts, strict=True):
            assert positions.tolist() == list(range(len(ids)))
            if ids[0] == -1:
                assert (set(ids), set(labels)) == ({-1}, {-100})
            else:
                assert labels.tolist() == [-100, *ids[1:]]
                found.append(ids.tolist())
    ended = [document + ([] if separator is None else [separator]) for document in documents if document]
    expected = [doc[start : start + row_length] for doc in ended for start in range(0, len(doc), row_length)]
    assert sorted(found) == sorted(expected)
    # No two rows could have been one.
    assert len(used) < 2 or sum(sorted(used)[:2]) > row_length


def test_a_pair_that_closes_a_row_beats_the_largest_piece():
    layout = lay_out(np.array([10, 9, 8, 5, 5, 3]), 20)
    assert (layout.sizes.tolist(), layout.rows.tolist()) == ([10, 5, 5, 9, 8, 3], [0, 3, 6])


def test_many_documents_leave_almost_no_padding():
    lengths = np.random.default_rng(0).lognormal(5.5, 1, 100_000).astype(np.int64)
    layout = lay_out(lengths, 1024)
    used = np.add.reduceat(layout.sizes, layout.rows[:-1])
    assert (used.sum(), used.max()) == (lengths.sum(), 1024)
    assert used.mean() > 0.999 * 1024


def test_a_batch_keeps_own_labels_and_marks_the_boundaries():
    documents = [
        {"input_ids": torch.tensor([1, 2, 3, 4]), "labels": [-100, -100, 3, 4]},
        {"input_ids": np.array([5, 6], np.uint16), "labels": 1},
        {"input_ids": [7]},
    ]
    batch = collate_packed(list(pack(documents, 6, separator=9)))
    assert {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()} == {
        "input_ids": [[1, 2, 3, 4, 9, 0], [5, 6, 9, 7, 9, 0]],
        "position_ids": [[0, 1, 2, 3, 4, 0], [0, 1, 2, 0, 1, 0]],
        "labels": [[-100, -100, 3, 4, 9, -100], [-100, 6, 9, -100, 9, -100]],
        "cu_seq_lens_q": [0, 5, 6, 9, 11, 12],
        "cu_seq_lens_k": [0, 5, 6, 9, 11, 12],
        "max_length_q": 5,
        "max_length_k": 5,
        "use_cache": False,
    }


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ([1, 2, 3], "has 3 tokens, but was packed as 2"),
        ({"text": "ab"}, r"has the fields \['text'\]"),
        ("ab", "Tokenize in the dataset"),
        ([0.5, 1.5], "type float64"),
        ({"input_ids": [1, 2], "labels": [1]}, "one integer label per token"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "already padded"),
    ],
)
def test_a_sample_that_cannot_be_packed_is_named(sample, message):
    with pytest.raises(SettingsError, match=f"[Ss]ample 1 .*{message}"):
        PackedRows([[1], sample], np.array([1, 2]), 4)[0]
