"""Datasets with each kind of label, for the tests of their counts."""

import numpy as np

from batchwire_server import PadCollate, Pipeline, SimpleDataset


def _rows(labels, **options):
    rows = [{"input_ids": [5, 6, 7], "labels": one} for one in labels]
    return Pipeline(SimpleDataset(rows), collate_fn=PadCollate(), **options)


tagged = _rows([[0, 0, -100], [0, 2, 0]] * 5, label_names=["O", "PER", "LOC"])
multi = _rows([[1.0, 0.0], [1.0, 1.0], [0.0, 0.0], [1.0, 0.0]], label_names=["news", "sport"])
scores = _rows(np.array([0.25, 0.1, 4.7, np.nan], np.float32))
# Class n has n + 1 samples.
many = Pipeline(range(465), labels=np.repeat(range(30), range(1, 31)), label_names=[f"class {n}" for n in range(30)])
