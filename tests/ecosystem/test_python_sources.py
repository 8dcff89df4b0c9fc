"""Hugging Face datasets, and packing and mixing from Python, through a real server."""

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, get_worker_info

from batchwire import RemoteLoader
from batchwire.errors import SettingsError, StateError
from batchwire_server import Pipeline, mix, packed, serve_locally
from tests.support import assert_same
from tests.support.files import load
from tests.support.loading import describe

NAMES = ["no", "yes", "maybe"]
COLUMNS = {
    "text": [f"text {row}" for row in range(30)],
    "input_ids": [[row + 1] * (1 + row * 7 % 11) for row in range(30)],
    "label": [int(row % 10 == 0) for row in range(30)],
}
PICKED = [29, 3, 3, 10, 7]


@pytest.fixture(scope="module", autouse=True)
def _no_registrations():
    """`serve_locally` would take along those of other test modules, and its server would import their libraries."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchwire.wire.codec.registration.BY_CLASS", {})
        yield


def hugging_face():
    import datasets
    from datasets import Array2D, ClassLabel, Dataset, Features, List, Value

    plain = Dataset.from_dict(COLUMNS).cast_column("label", ClassLabel(names=NAMES))
    shuffled = plain.shuffle(seed=1)
    tagged = Dataset.from_dict(
        {
            "words": [["a", "b"], ["c"]],
            "input_ids": [[5, 6], [7]],
            "attention_mask": [[1, 1], [1]],
            "tags": [[0, 1], [2]],
        }
    ).cast_column("tags", List(ClassLabel(names=NAMES)))
    numbers = Dataset.from_dict(
        {"vector": [[0.5, 1], [2, 3]], "grid": [[[1]], [[2]]], "score": [0.5, 1], "answer": [{"at": [1]}, {"at": []}]},
        Features(
            vector=List(Value("float64")),
            grid=Array2D((1, 1), "int64"),
            score=Value("float64"),
            answer={"at": List(Value("int32"))},
        ),
    )
    photos = Dataset.from_dict({"image": [Image.new("RGB", (3, 2), colour) for colour in ("red", "blue")]})
    photos = photos.cast_column("image", datasets.Image())
    sources = {"plain": plain, "tagged": tagged, "numbers": numbers, "photos": photos}
    return {
        **sources,
        **{f"{name}-{form}": data.with_format(form) for name, data in sources.items() for form in ("torch", "numpy")},
        "shuffled": shuffled,
        "selected": plain.select(PICKED),
        "sliced": plain.select(range(5, 20)),
        "filtered": shuffled.filter(lambda row: len(row["input_ids"]) > 3).with_format("torch"),
        "subset": Subset(shuffled, PICKED),
        "joined": datasets.concatenate_datasets([plain.select(PICKED), shuffled]),
        "narrowed": plain.with_format("torch", columns=["input_ids"]),
        "transformed": plain.with_transform(lambda rows: {"input_ids": [[1, *ids] for ids in rows["input_ids"]]}),
        "loader": DataLoader(plain, batch_size=4, collate_fn=lambda rows: [row["text"] for row in rows]),
        "mixed": mix({"a": plain, "b": shuffled}, {"a": 1, "b": 1}),
        "packed": packed(shuffled, 16),
    }


class Documents:
    """Of no use until a worker has opened it."""

    token = None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return [self.token + index] * 4


def open_documents(_):
    get_worker_info().dataset.token = 100


def loaders():
    settings = {"batch_size": 3, "shuffle": True, "drop_last": True, "generator": torch.Generator().manual_seed(7)}
    documents = DataLoader(Documents(), worker_init_fn=open_documents, **settings)
    return {
        "packed-loader": packed(Pipeline(documents, lengths=[4] * 40), 8),
        "mixed-loaders": mix({"a": DataLoader(range(10), **settings), "b": range(10, 20)}, {"a": 3, "b": 1}),
    }


@pytest.fixture(scope="module")
def served():
    pytest.importorskip("datasets")
    return {**hugging_face(), **loaders()}


@pytest.fixture(scope="module")
def url(served):
    with serve_locally(served, workers=2) as url:
        yield url


def first_batch(url, name):
    with RemoteLoader(url, name, batch_size=2) as loader:
        return loader.peek()


EXPECTED = {
    "plain": {
        "text": ["text 0", "text 1"],
        "input_ids": torch.tensor([[1] + [0] * 7, [2] * 8]),
        "attention_mask": torch.tensor([[1] + [0] * 7, [1] * 8]),
        "label": torch.tensor([1, 0]),
    },
    "tagged": {
        "words": [["a", "b"], ["c"]],
        "input_ids": torch.tensor([[5, 6], [7, 0]]),
        "attention_mask": torch.tensor([[1, 1], [1, 0]]),
        "tags": torch.tensor([[0, 1], [2, -100]]),
    },
    "numbers": {
        "vector": torch.tensor([[0.5, 1], [2, 3]]),
        "grid": torch.tensor([[[1]], [[2]]]),
        "score": torch.tensor([0.5, 1]),
        "answer": [{"at": [1]}, {"at": []}],
    },
    "photos": {
        "image": torch.tensor([[255, 0, 0], [0, 0, 255]], dtype=torch.uint8).view(2, 3, 1, 1).expand(2, 3, 2, 3)
    },
}


@pytest.mark.parametrize("form", ["", "-torch", "-numpy"])
@pytest.mark.parametrize("name", EXPECTED)
def test_every_format_is_collated_alike(url, name, form):
    assert_same(first_batch(url, name + form), EXPECTED[name])


@pytest.mark.parametrize(
    "name", ["plain", "plain-torch", "shuffled", "selected", "sliced", "filtered", "subset", "joined"]
)
def test_lengths_and_labels_follow_the_rows(url, served, name):
    rows = [served[name][index] for index in range(len(served[name]))]
    pipeline = Pipeline(served[name])
    assert pipeline.lengths.tolist() == [len(row["input_ids"]) for row in rows]
    assert pipeline.labels.tolist() == [int(row["label"]) for row in rows]
    seen = []
    with RemoteLoader(url, name, max_tokens=24, shuffle=True) as loader:
        for batch in loader:
            assert batch["input_ids"].numel() <= 24
            assert batch["text"] == [rows[index]["text"] for index in loader.last.indices]
            seen += loader.last.indices
        assert loader.label_names == NAMES
    assert sorted(seen) == list(range(len(rows)))


def test_class_labels_serve_the_balanced_sampler(url):
    with RemoteLoader(url, "shuffled", batch_size=30, sampler="balanced") as loader:
        labels = torch.cat([batch["label"] for _ in range(10) for batch in loader])
    assert 0.4 < labels.float().mean() < 0.6


def test_hidden_columns_transforms_and_a_loader_are_respected(url):
    assert list(first_batch(url, "narrowed")) == ["input_ids", "attention_mask"]
    assert first_batch(url, "loader") == ["text 0", "text 1"]
    assert [describe(url, name)["label_names"] for name in ("narrowed", "loader", "tagged")] == [None, NAMES, NAMES]
    with RemoteLoader(url, "transformed", max_tokens=22) as loader:
        masks = [batch["attention_mask"] for batch in loader]
    assert max(mask.numel() for mask in masks) <= 22
    assert sum(int(mask.sum()) for mask in masks) == sum(map(len, COLUMNS["input_ids"])) + 30


def test_they_can_be_mixed_and_packed(url):
    assert list(first_batch(url, "mixed")) == list(EXPECTED["plain"])
    with RemoteLoader(url, "packed", batch_size=100) as loader:
        (batch,) = loader
    assert batch["input_ids"].flatten().bincount()[1:].tolist() == list(map(len, COLUMNS["input_ids"]))


def test_a_checkpoint_fits_the_same_rows_built_again_and_no_others(url):
    with RemoteLoader(url, "shuffled", batch_size=4, shuffle=True) as loader:
        batches = iter(loader)
        next(batches)
        state, rest = loader.state_dict(), list(batches)
    with RemoteLoader(url, "plain", batch_size=4, shuffle=True) as loader, pytest.raises(StateError, match="fingerp"):
        loader.load_state_dict(state)
    again = serve_locally(lambda: hugging_face()["shuffled"], workers=1)
    with again as other, RemoteLoader(other, "train", batch_size=4, shuffle=True) as loader:
        loader.load_state_dict(state)
        assert_same(list(loader), rest)


def test_saved_files_keep_their_class_names(served, tmp_path):
    served["plain"].to_parquet(tmp_path / "train.parquet")
    served["plain"].select([1, 2]).to_csv(tmp_path / "validation.csv", columns=["text", "label"])
    served["tagged"].save_to_disk(tmp_path / "tagged")
    train = load(tmp_path, "train.parquet", text="text")
    assert (train.label_names, train.labels.tolist()) == (NAMES, COLUMNS["label"])
    validation = load(tmp_path, "validation.csv", text="text", labels_from=str(tmp_path / "train.parquet"))
    assert (validation.label_names, validation.labels.tolist()) == (NAMES, [0, 0])
    assert load(tmp_path, "tagged", tokens="input_ids", label="tags").label_names == NAMES


def test_what_cannot_be_served_is_explained(served):
    from datasets import DatasetDict

    with pytest.raises(SettingsError, match=r"splits \['train'\]"):
        Pipeline(DatasetDict(train=served["plain"]))
    with pytest.raises(SettingsError, match="format 'arrow'"):
        Pipeline(served["plain"].with_format("arrow"))


@pytest.mark.parametrize("name", ["packed-loader", "mixed-loaders"])
def test_a_loader_lends_its_settings_through_packing_and_mixing(url, name):
    inherited = {"batch_size": 3, "shuffle": True, "drop_last": True, "seed": 7}
    assert inherited.items() <= describe(url, name)["defaults"].items()
    with RemoteLoader(url, name) as loader:
        batches = list(loader)
    assert len(batches) == 6
    if name == "packed-loader":
        assert all(batch["input_ids"].shape == (3, 8) and batch["input_ids"].min() >= 100 for batch in batches)
    else:
        assert 13 <= (torch.cat(batches) < 10).sum() <= 14
