"""Shards as WebDataset and Hugging Face datasets write them, read as those libraries read them."""

import datasets
import numpy as np
import pytest
import webdataset

from tests.support.files import load
from tests.support.shards import picture, records, streamed

PICTURES = [picture(at) for at in range(9)]


def served(pipeline):
    return [(sample["pixel_values"].permute(1, 2, 0).tolist(), sample["labels"]) for sample in streamed(pipeline)]


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_webdataset(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "train-%03d.tar"), maxcount=4, verbose=0) as writer:
        for at, data in enumerate(PICTURES):
            writer.write({"__key__": f"n0/{at}", "jpg": data, "cls": at % 3, "json": {"at": at}})
    pipeline = load(tmp_path, name := "train-{000..002}.tar")
    theirs = webdataset.WebDataset(str(tmp_path / name), shardshuffle=False).decode("rgb8").to_tuple("jpg", "cls")
    assert served(pipeline) == [(image.tolist(), label) for image, label in theirs]
    assert records(pipeline.dataset, lambda size: range(0, size, 512)) == records(pipeline.dataset)


def test_hugging_face_images(tmp_path):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["z", "y", "x"])})
    columns = {"image": [{"bytes": data, "path": None} for data in PICTURES], "label": [0, 1, 2] * 3}
    theirs = datasets.Dataset.from_dict(columns, features)
    theirs.to_parquet(tmp_path / "a.parquet")
    theirs.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        pipeline = load(tmp_path, name, stream=True)
        assert served(pipeline) == [(np.asarray(row["image"]).tolist(), row["label"]) for row in theirs]
        assert pipeline.label_names == ["z", "y", "x"]
