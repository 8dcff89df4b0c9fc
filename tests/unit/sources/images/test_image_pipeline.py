import pickle
import shutil

import pytest
import torch
from PIL import Image

from batchwire.errors import SettingsError
from batchwire_server.sources.registry import DatasetConfig, load_source
from tests.support import real_data


def make(root, shades):
    for name, shade in shades.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 4), shade).save(root / name / "0.bmp")
    return root


def build(root, **options):
    return load_source(DatasetConfig(source=str(root), **options), root / "unused")


def test_batches_hold_uint8_pixels_and_int64_labels(tmp_path):
    pipeline = pickle.loads(pickle.dumps(build(make(tmp_path, {"dog": 20, "cat": 10}), on_error="skip")))
    batch = pipeline.collate_fn([pipeline.dataset[1], pipeline.dataset[0]])
    pixels = torch.tensor([20, 10], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 4, 6)
    torch.testing.assert_close(batch, {"pixel_values": pixels, "labels": torch.tensor([1, 0])})
    assert (pipeline.label_names, pipeline.labels.tolist(), pipeline.on_error) == (["cat", "dog"], [0, 1], "skip")


@pytest.mark.parametrize("source", ["train", "names.json", "names.txt"])
def test_a_validation_folder_that_lacks_a_class_shares_the_ids(tmp_path, source):
    make(tmp_path / "train", {"ant": 0, "bee": 0, "cat": 0})
    (tmp_path / "names.json").write_text('["ant", "bee", "cat"]')
    (tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbfant\r\nbee\r\ncat\r\n\r\n")
    pipeline = build(make(tmp_path / "val", {"ant": 0, "cat": 0}), labels_from=str(tmp_path / source))
    assert (pipeline.label_names, pipeline.labels.tolist()) == (["ant", "bee", "cat"], [0, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [('["dog"]', r"classes \['cat'\]"), ('["cat", "cat"]', "more than once"), ("{}", "list of names"), ("[", "read")],
)
def test_bad_label_lists_are_refused(tmp_path, text, message):
    (tmp_path / "names.json").write_text(text)
    with pytest.raises(SettingsError, match=message):
        build(make(tmp_path / "val", {"cat": 0}), labels_from=str(tmp_path / "names.json"))


def test_table_options_are_refused(tmp_path):
    with pytest.raises(SettingsError, match="an image folder, which has no use for --header, --text"):
        build(make(tmp_path, {"cat": 0}), text="body", header=False)


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    root = make(tmp_path / "here", {"cat": 10, "dog": 20})
    original = build(root).fingerprint
    copy = shutil.copytree(root, tmp_path / "there", copy_function=shutil.copyfile)
    (copy / "Thumbs.db").touch()
    assert build(copy).fingerprint == original
    assert build(copy, fingerprint="v2").fingerprint == "v2"
    assert build(copy, crop=2).fingerprint != build(copy, center_crop=2).fingerprint
    changed = {original, build(copy, resize=2).fingerprint, build(make(copy, {"cat": 11})).fingerprint}
    assert len(changed | {build(make(copy, {"eel": 0})).fingerprint}) == 4


def test_mixed_sizes_are_refused_at_start_up_but_a_bad_file_is_not(tmp_path):
    make(tmp_path, {"cat": 0})
    (tmp_path / "cat/1.png").touch()
    assert len(build(tmp_path).dataset) == 2
    Image.new("L", (12, 8)).save(tmp_path / "cat/2.png")
    with pytest.raises(SettingsError, match=r"0\.bmp is 6x4 and .*2\.png is 12x8.*set resize"):
        build(tmp_path)
    assert build(tmp_path, resize=2, keep_shape=True).dataset[2]["pixel_values"].shape == (3, 2, 3)


@pytest.mark.parametrize(
    ("options", "rows", "columns"), [({"center_crop": 2}, (1, 3), (3, 5)), ({"resize": 4}, (0, 4), (2, 6))]
)
def test_a_center_crop_is_always_the_middle(tmp_path, options, rows, columns):
    pixels = torch.arange(32, dtype=torch.uint8).view(4, 8)
    (tmp_path / "a").mkdir()
    Image.fromarray(pixels.numpy()).save(tmp_path / "a/wide.png")
    Image.fromarray(pixels.T.numpy()).save(tmp_path / "a/tall.png")
    dataset = build(tmp_path, **options).dataset
    middle = pixels[slice(*rows), slice(*columns)]
    for _ in range(5):
        assert [sample["pixel_values"][0].tolist() for sample in dataset] == [middle.T.tolist(), middle.tolist()]


def test_two_ways_to_cut_are_refused(tmp_path):
    with pytest.raises(SettingsError, match="crop and center_crop exclude each other"):
        build(make(tmp_path, {"cat": 0}), crop=2, center_crop=2)


def test_grocery_photos():
    with pytest.raises(SettingsError, match="leave out keep_shape"):
        build(real_data("grocery_photos"), resize=64, keep_shape=True)
    pipeline = build(real_data("grocery_photos"), resize=64, crop=56, flip=True)
    batch = pipeline.collate_fn(list(pipeline.dataset))
    assert pipeline.label_names == ["Banana", "Carrots", "Cucumber", "Kiwi", "Lemon", "Pineapple"]
    assert batch["pixel_values"].shape == (60, 3, 56, 56)
    assert batch["labels"].bincount().tolist() == [10] * 6
