"""Images in tar shards and in Parquet give what an image folder gives."""

import gzip
import json
import random

import pytest

from batchwire import SettingsError
from tests.support import assert_same
from tests.support.files import load, write
from tests.support.shards import exactly, faults, parquet, picture, streamed, tar

CLASSES = ["cat", "cat", "dog", "dog"]
ENDINGS = ["jpg", "PNG", "jpeg", "webp"]
PICTURES = [picture(at, (40 + 9 * at, 36), kind) for at, kind in enumerate(["JPEG", "PNG", "JPEG", "WEBP"])]
SAVED = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})}


def shard(**members):
    """Each keyword is a member's ending, with a function from a sample's number to its content."""
    return tar(
        [("README.md", "No sample.")]
        + [
            member
            for at, data in enumerate(PICTURES)
            for member in [
                (f"a.b/{at}.{ENDINGS[at]}", data),
                *((f"a.b/{at}.{end}", f(at)) for end, f in members.items()),
            ]
        ]
    )


def rows(image):
    return [{"id": at, "image": image(data), "label": at // 2} for at, data in enumerate(PICTURES)]


SOURCES = {
    "cls.tar": shard(cls=lambda at: f"{at // 2}\n", txt=lambda at: "unused"),
    "cls.tgz": gzip.compress(shard(cls=lambda at: CLASSES[at])),
    "json.tar": shard(json=lambda at: json.dumps({"width": 3, "label": CLASSES[at]})),
    "bytes.parquet": parquet(rows(lambda data: data)),
    "struct.parquet": parquet(rows(lambda data: {"bytes": data, "path": "a.jpg"}), SAVED),
}


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize(
    "options", [{"resize": 16}, {"resize": 32, "crop": 20, "flip": True}, {"random_resized_crop": 12}]
)
def test_the_samples_are_an_image_folders(tmp_path, name, options):
    for at, data in enumerate(PICTURES):
        write(tmp_path, f"folder/{CLASSES[at]}/{at}.{ENDINGS[at]}", data)
    folder = load(tmp_path, "folder", **options)
    names = None if name.startswith("struct") else str(tmp_path / "folder")
    pipeline = load(tmp_path, name, SOURCES[name], stream="parquet" in name or None, labels_from=names, **options)
    random.seed(0)
    expected = [folder.dataset[at] for at in range(4)]
    random.seed(0)
    found = streamed(pipeline)
    assert exactly(found) == exactly(expected)
    assert_same(pipeline.collate_fn(found), folder.collate_fn(expected))
    assert (pipeline.label_names, pipeline.dataset.group_weight) == (["cat", "dog"], None)


@pytest.mark.parametrize(
    ("members", "options", "keys"),
    [
        ({}, {}, []),
        ({"txt": lambda at: "a" * at}, {}, ["input_ids", "attention_mask"]),
        ({"json": lambda at: json.dumps({"caption": "a" * at})}, {}, ["input_ids", "attention_mask"]),
        ({"txt": lambda at: "a" * at, "cls": str}, {"text": "txt"}, ["input_ids", "attention_mask", "labels"]),
        ({"txt": str}, {"label": "txt"}, ["labels"]),
        (
            {"json": lambda at: json.dumps({"score": at + 0.0})},
            {"label": "json.score", "label_kind": "float"},
            ["labels"],
        ),
    ],
)
def test_what_is_served_beside_an_image(tmp_path, members, options, keys):
    pipeline = load(tmp_path, "a.tar", shard(**members), resize=8, **options)
    batch = pipeline.collate_fn(streamed(pipeline))
    assert (set(batch), batch["pixel_values"].shape) == ({"pixel_values", *keys}, (4, 3, 8, 8))
    for key in {"labels", "attention_mask"} & set(keys):
        assert batch[key].reshape(4, -1).sum(1).tolist() == [0, 1, 2, 3]


def test_parquet_with_named_text_serves_images_only_when_an_option_asks_for_them(tmp_path):
    write(tmp_path, "a.parquet", parquet([{"jpg": PICTURES[0], "caption": "a cat"}]))
    for options, keys in [({}, ["input_ids"]), ({"resize": 8}, ["pixel_values", "input_ids"])]:
        assert list(streamed(load(tmp_path, "a.parquet", stream=True, text="caption", **options))[0]) == keys


def test_image_column_chooses_among_a_streams_images(tmp_path):
    pairs = [{"a": PICTURES[0], "b": {"bytes": PICTURES[1], "path": "b.png"}, "text": "a cat", "label": 0}]
    write(tmp_path, "a.parquet", parquet(pairs))
    for column, width in [("a", 40), ("b", 49)]:
        [sample] = streamed(load(tmp_path, "a.parquet", stream=True, image_column=column, text="text", label="label"))
        assert sample["pixel_values"].shape == (3, 36, width)
    with pytest.raises(SettingsError, match="no image bytes in 'text'"):
        load(tmp_path, "a.parquet", stream=True, image_column="text")


@pytest.mark.parametrize("options", [{}, {"resize": 8}])
@pytest.mark.parametrize(("column", "names"), [("kind", ["y", "z"]), ("sort", ["x", "y", "z"])])
def test_labels_from_a_table_reads_the_served_column_or_else_its_label(tmp_path, options, column, names):
    training = [{"image": PICTURES[0], "label": "xyz"[at % 3], "kind": "yz"[at % 2]} for at in range(6)]
    table = str(write(tmp_path, "train.parquet", parquet(training)))
    write(tmp_path, "a.parquet", parquet([{"image": PICTURES[0], column: "z"}]))
    pipeline = load(tmp_path, "a.parquet", stream=True, label=column, labels_from=table, **options)
    assert (pipeline.label_names, streamed(pipeline)[0]["labels"]) == (names, names.index("z"))


def test_bad_samples_are_named(tmp_path):
    image = PICTURES[0]
    members = [("1.jpg", image), ("1.cls", "0"), ("2.jpg", image), ("3.cls", "0"), ("4.jpg", image), ("4.png", image)]
    members += [("4.cls", "0"), ("5.jpg", "no image"), ("5.cls", "0")]
    pipeline = load(tmp_path, "a.tar", tar(members), resize=8)
    found = faults(pipeline.dataset)
    assert [fault.partition(": ")[2].partition(",")[0] for fault in found] == [
        "it has no .cls member",
        "it has no image",
        "it has more than one image",
    ]
    assert found[0].startswith(f"{tmp_path}/a.tar, sample '2' at byte ")
    with pytest.raises(SettingsError, match=r"a\.tar, sample '5' at byte \d+ cannot be read as an image: its format"):
        streamed(pipeline)


def test_a_folder_of_tars_is_streamed_without_its_side_files(tmp_path):
    write(tmp_path, "shards/00.tar", SOURCES["cls.tar"])
    write(tmp_path, "shards/00.parquet", parquet([{"url": "a"}]))
    write(tmp_path, "shards/00_stats.json", "{}")
    assert [shard.name for shard in load(tmp_path, "shards", resize=8).dataset.shards] == ["00.tar"]


@pytest.mark.parametrize(
    ("name", "content", "options", "advice"),
    [
        ("a.tar", SOURCES["cls.tar"], {}, "is 40x36 and .* is 49x36. A batch needs one size"),
        ("a.tar", SOURCES["cls.tar"], {"stream": False}, "can only be streamed"),
        ("a.tar", SOURCES["cls.tar"], {"resize": 8, "pack": 8}, "--pack serves tokens alone"),
        ("a.tar", SOURCES["json.tar"], {"resize": 8}, "--labels-from"),
        ("a.tar", "not a tar", {}, "as a tar file at byte 0"),
        ("a.parquet", parquet([{"a": PICTURES[0], "b": PICTURES[0]}]), {"stream": True}, "has images in 'a', 'b'"),
        ("a.parquet", SOURCES["bytes.parquet"], {"resize": 8, "cache_samples": True}, "is for image files"),
    ],
    ids=range(7),
)
def test_refusals_at_start_up(tmp_path, name, content, options, advice):
    with pytest.raises(SettingsError, match=advice):
        load(tmp_path, name, content, **options)
