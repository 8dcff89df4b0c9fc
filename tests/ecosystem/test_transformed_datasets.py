"""What is inferred from a Hugging Face dataset's columns, where a transform changes its samples."""

import datasets

from batchwire_server import Pipeline, packed


def twice(row):
    return {**row, "input_ids": row["input_ids"] * 2}


def test_labels_hold_after_a_transform_and_lengths_do_not():
    dataset = datasets.Dataset.from_dict({"input_ids": [[1], [2, 3]], "label": ["no", "yes"]})
    pipeline = Pipeline(dataset.class_encode_column("label"), transform=twice)
    assert (pipeline.lengths, pipeline.labels.tolist(), pipeline.label_names) == (None, [0, 1], ["no", "yes"])
    batch = pipeline.collate_fn(pipeline.dataset.__getitems__([0, 1]))
    assert batch["input_ids"].tolist() == [[1, 1, 0, 0], [2, 3, 2, 3]]
    assert packed(pipeline, 6).dataset[0]["input_ids"].tolist() == [1, 1, 2, 3, 2, 3]
