import json

import numpy as np
import pytest
from torch.utils.data import DataLoader

from batchwire.errors import DataError, SettingsError
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.transforms.mix import mix
from batchwire_server.transforms.pack import packed
from tests.support import real_data

DOCUMENTS = [[1, 2, 3], [4], [5, 6]]


class Documents:
    def __init__(self, broken=None):
        self.broken, self.reads, self.epoch = broken, 0, None

    def __len__(self):
        return len(DOCUMENTS)

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("torn page")
        self.reads += 1
        return DOCUMENTS[index], 0

    def set_epoch(self, epoch):
        self.epoch = epoch


def tokens(pipeline):
    return [row["input_ids"].tolist() for row in pipeline.dataset]


@pytest.mark.parametrize(("lengths", "reads"), [(None, 3), (len, 3), ([3, 1, 2], 0), (np.uint8([3, 1, 2]), 0)])
def test_documents_are_measured_once_and_only_when_needed(lengths, reads):
    documents = Documents()
    pipeline = packed(Pipeline(documents, lengths=lengths), 4, pad_value=9)
    assert documents.reads == reads
    assert (tokens(pipeline), pipeline.lengths.tolist()) == ([[1, 2, 3, 4], [5, 6, 9, 9]], [4, 4])


def test_hooks_carry_over():
    documents = Documents()
    pipeline = packed(Pipeline(documents, reseed=print, decode=list), 4)
    Fetcher("rows", pipeline).begin(3)
    assert (documents.epoch, pipeline.reseed, pipeline.decode) == (3, print, list)


def test_a_bad_document_is_named_or_counted(caplog):
    with pytest.raises(DataError, match="Sample 1 of 'documents' raised OSError: torn page"):
        packed(Pipeline(Documents(broken=1)), 5)
    assert tokens(packed(Pipeline(Documents(broken=1), on_error="skip"), 5)) == [[1, 2, 3, 5, 6]]
    assert "skipped 1 samples that failed to load, such as [1]" in caplog.text


def test_splits_are_counted(caplog):
    caplog.set_level("INFO")
    packed(Pipeline([[1] * 9, [], [2]]), 4)
    assert "3 rows of 4 tokens, 83.3% full. 1 longer ones were split, and 1 were empty" in caplog.text


def test_the_fingerprint_follows_the_source_and_the_options():
    def fingerprint(source, row_length=4, **options):
        return packed(Pipeline(DOCUMENTS, fingerprint=source), row_length, **options).fingerprint

    assert (fingerprint(None), fingerprint("a")) == (None, fingerprint("a"))
    others = [fingerprint("b"), fingerprint("a", 5), fingerprint("a", separator=0), fingerprint("a", pad_value=1)]
    assert len({"a", fingerprint("a"), *others}) == 6


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Pipeline(DOCUMENTS), {"row_length": 1}, "at least 2"),
        (Pipeline(DOCUMENTS), {"row_length": 4, "separator": "</s>"}, "separator must be a token id"),
        (Pipeline(DOCUMENTS, lengths=[1.5, 1, 2]), {"row_length": 4}, "number of tokens"),
        (DataLoader(DOCUMENTS, sampler=[0, 2]), {"row_length": 4}, "sampler .* cannot be kept"),
        (Pipeline([[]]), {"row_length": 4}, "nothing to pack"),
        (mix({"a": DOCUMENTS}, {"a": 1}), {"row_length": 4}, "Pack each part"),
    ],
)
def test_bad_settings_are_refused(source, options, message):
    with pytest.raises(SettingsError, match=message):
        packed(source, **options)


@pytest.mark.parametrize("separator", [None, 256])
def test_gsm8k_rows_are_98_percent_full(separator):
    problems = map(json.loads, real_data("gsm8k/test.jsonl").read_text().splitlines())
    documents = [np.frombuffer(f"{row['question']}\n{row['answer']}".encode(), np.uint8) for row in problems]
    ids = np.array(tokens(packed(Pipeline(documents), 1024, separator=separator)))
    assert np.count_nonzero(ids) == sum(len(document) + (separator is not None) for document in documents)
    assert np.count_nonzero(ids) / ids.size >= 0.98


def test_documents_are_measured_one_by_one_where_many_at_once_are_refused():
    class Limited(list):
        def __getitems__(self, indices):
            assert len(indices) <= 100
            return [self[index] for index in indices]

    assert len(packed(Limited([[1, 2]] * 300), 4).dataset) == 150
