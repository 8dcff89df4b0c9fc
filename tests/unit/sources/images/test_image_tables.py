"""Images whose labels or captions are in a table, and folders that are not what they seem."""

import json
import pickle
import random
import re
import shlex
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchwire.errors import SettingsError
from batchwire_server import mix
from tests.support import web
from tests.support.files import load, serve, write
from tests.support.images import encoded, noise

PETS = [(10, "dog"), (20, "cat"), (30, "dog"), (40, "cat")]
CSV = "file_name,label\n" + "".join(f"{shade}.png,{label}\n" for shade, label in PETS)


def png(shade):
    return encoded(Image.new("L", (6, 4), shade), "PNG")


def put(folder, pattern="{}.png", shades=(10, 20, 30, 40)):
    """Each image is known by its shade."""
    for shade in shades:
        write(folder, pattern.format(shade), png(shade))


def served(pipeline):
    """Each image's shade, with its class or else its caption."""
    batch = pipeline.collate_fn([pipeline.dataset[index] for index in range(len(pipeline.dataset))])
    shades = batch["pixel_values"][:, 0, 0, 0].tolist()
    if "labels" in batch:
        return [(shade, pipeline.label_names[label]) for shade, label in zip(shades, batch["labels"], strict=True)]
    if "input_ids" in batch:
        return [
            (shade, bytes(ids).rstrip(b"\0").decode())
            for shade, ids in zip(shades, batch["input_ids"].tolist(), strict=True)
        ]
    return shades


def refusal(folder, name, **options):
    with pytest.raises(SettingsError) as caught:
        load(folder, name, **options)
    return str(caught.value)


def parquet(path, columns, metadata=None):
    pq.write_table(pa.table(columns).replace_schema_metadata(metadata), path)


@pytest.mark.parametrize("table", ["metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.csv"])
@pytest.mark.parametrize("inside", ["", "images/", "train/"])
def test_labels_come_from_the_folder_s_table(tmp_path, caplog, table, inside):
    put(tmp_path / "pets" / inside)
    rows = [{"file_name": f"{inside}{shade}.png", "label": label} for shade, label in PETS]
    if table.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "pets" / table)
    else:
        write(tmp_path / "pets", table, rows if table.endswith("jsonl") else CSV)
    for source in ("pets", f"pets/{table}"):
        pipeline = pickle.loads(pickle.dumps(load(tmp_path, source)))
        assert served(pipeline) == PETS
        assert (pipeline.labels.tolist(), pipeline.attributes["classes"]) == ([1, 0, 1, 0], ["cat", "dog"])
    assert not caplog.text


def test_captions_and_other_kinds_of_label(tmp_path):
    put(tmp_path / "a", shades=(10, 20))
    rows = [
        {"file_name": "20.png", "text": "a cat", "age": 1.5},
        {"file_name": "10.png", "text": "two dogs", "age": 3.0},
    ]
    write(tmp_path, "a/metadata.jsonl", rows)
    assert served(captions := load(tmp_path, "a")) == [(20, "a cat"), (10, "two dogs")]
    assert served(load(tmp_path, "a/metadata.jsonl")) == served(captions)
    assert captions.lengths.tolist() == [5, 8]
    ages = load(tmp_path, "a", label="age")
    assert ages.collate_fn([ages.dataset[1], ages.dataset[0]])["labels"].tolist() == [3.0, 1.5]
    write(tmp_path, "a/metadata.jsonl", [{"file_name": "10.png", "caption": ["a dog", "it barks"]}])
    assert "Write a row for each caption" in refusal(tmp_path, "a")


@pytest.mark.parametrize(
    "spelling",
    ["{}", "{}.PNG", " {}.png ", "./caf\u00e9/{}.png", "cafe\u0301\\{}.png", "C:\\data\\photos\\caf\u00e9\\{}.png"],
)
def test_names_are_found_as_people_write_them(tmp_path, spelling):
    put(tmp_path / "photos/caf\u00e9")
    write(tmp_path, "train.csv", "id,breed\n" + "".join(f"{spelling.format(shade)},{label}\n" for shade, label in PETS))
    assert served(load(tmp_path, "train.csv", images=str(tmp_path / "photos"))) == PETS


def test_folders_beside_another_table_get_a_warning_whose_command_serves_it(tmp_path, caplog):
    put(tmp_path / "a/part_1", shades=(10, 20))
    put(tmp_path / "a/part_2", shades=(30, 40))
    write(tmp_path, "a/truth.csv", CSV.replace(".png", "").replace("file_name", "image_id"))
    assert load(tmp_path, "a").label_names == ["part_1", "part_2"]
    table, images = re.search(r"instead, serve: (\S+) --images (\S+)", caplog.text).groups()
    assert served(load(tmp_path, table, images=images)) == PETS


def test_a_pasted_name_and_an_empty_column(tmp_path):
    put(tmp_path, "photo {}.png", (10,))
    write(tmp_path, "a.csv", "file_name,label\nphoto\u00a010.png,dog\n")
    assert served(load(tmp_path, "a.csv")) == [(10, "dog")]
    write(tmp_path, "a.csv", "file_name,photo,label\n,photo 10,dog\n")
    assert "has nothing in 'file_name'" in refusal(tmp_path, "a.csv", image_column="file_name")
    assert served(load(tmp_path, "a.csv", image_column="photo")) == [(10, "dog")]


def test_tables_inside_the_folders_get_a_warning_whose_glob_serves_them(tmp_path, caplog):
    for shade in (10, 20):
        write(tmp_path, f"a/part-{shade}/0.png", png(shade))
        write(tmp_path, f"a/part-{shade}/metadata.jsonl", [{"file_name": "0.png", "text": f"shade {shade}"}])
    load(tmp_path, "a")
    pattern = re.search(r"To serve the tables in them, serve '(.*)'", caplog.text)[1]
    assert served(load(tmp_path, pattern)) == [(10, "shade 10"), (20, "shade 20")]


def test_images_and_their_table_behind_a_url(tmp_path):
    put(tmp_path / "site/pets/images")
    write(tmp_path, "site/pets/metadata.csv", CSV)
    with web.web_server(tmp_path / "site") as site:
        for source in ("pets", "pets/metadata.csv"):
            assert served(serve(tmp_path, f"a={site.with_password}/{source}")["a"]) == PETS


def test_no_name_leads_out_of_the_folder_or_to_another_split(tmp_path):
    put(tmp_path / "train")
    put(tmp_path / "test")
    for name in ("../test/10.png", "test/10.png", tmp_path / "test/10.png"):
        write(tmp_path, "a.csv", f"image,label\n{name},dog\n20.png,cat\n")
        assert "1 of the 2 rows" in refusal(tmp_path, "a.csv", images=str(tmp_path / "train"))


def test_kaggle_s_layout_is_refused_with_a_command_that_works(tmp_path):
    put(tmp_path / "my data/train_images")
    put(tmp_path / "my data/test_images", shades=(10, 99))
    write(tmp_path, "my data/sample_submission.csv", "id_code,diagnosis\n10,0\n99,0\n")
    write(tmp_path, "my data/train.csv", "id_code,diagnosis\n10,0\n20,2\n30,2\n40,0\n")
    table, flag, images = shlex.split(refusal(tmp_path, "my data").partition("as in: ")[2])
    assert (flag, served(load(tmp_path, table, images=images))) == (
        "--images",
        [(10, "0"), (20, "2"), (30, "2"), (40, "0")],
    )
    assert re.search(r"may be any of .*--images '.*train_images'", refusal(tmp_path, table, resize=4))


def test_rows_without_an_image_and_images_without_a_row_are_named(tmp_path, caplog):
    put(tmp_path / "a", shades=(10, 30, 40, 50))
    write(tmp_path, "a/metadata.csv", CSV)
    assert re.search(r"1 of the 4 rows .* no image .*'20\.png'.*--on-error skip", refusal(tmp_path, "a"))
    pipeline = load(tmp_path, "a", on_error="skip")
    assert (served(pipeline), pipeline.labels.tolist()) == ([PETS[0], *PETS[2:]], [1, 1, 0])
    assert re.search(r"'20\.png'\. They are left out.*\n.*1 images in .* have no row .*'50\.png'", caplog.text)
    put(tmp_path / "a", shades=(20,))
    assert served(load(tmp_path, "a", on_error="skip")) == PETS


def test_a_table_far_from_its_images_asks_for_their_folder(tmp_path):
    put(tmp_path / "photos")
    write(tmp_path, "tables/a.csv", CSV)
    for options in ({}, {"on_error": "skip"}):
        assert "Name the images' folder with --images" in refusal(tmp_path, "tables/a.csv", **options)
    assert "Leave out --stream" in refusal(tmp_path, "tables/a.csv", stream=True)
    write(tmp_path, "tables/a.toml", "[datasets.a]\nsource = 'a.csv'\nimages = '../photos'")
    assert served(serve(tmp_path, "tables/a.toml")["a"]) == PETS


def test_columns_are_asked_for_where_several_could_be_meant(tmp_path):
    put(tmp_path)
    write(tmp_path, "a.csv", "left,right,kind,size\n10.png,20.png,x,big\n30.png,40.png,y,big\n")
    assert "--image-column 'left'" in refusal(tmp_path, "a.csv")
    assert "with --label or --text, or set --label ''" in refusal(tmp_path, "a.csv", image_column="left")
    assert served(load(tmp_path, "a.csv", image_column="right", label="kind")) == [(20, "x"), (40, "y")]
    assert served(load(tmp_path, "a.csv", image_column="left", label="")) == [10, 30]


def test_a_table_that_has_inputs_of_its_own_stays_a_table(tmp_path, caplog):
    write(tmp_path, "a.csv", "text,image,label\nhello,10.png,a\nworld,20.png,b\n")
    assert list(load(tmp_path, "a.csv").dataset[0]) == ["input_ids", "labels"]
    assert "The images in 'image' are not served. To serve them, set --image-column 'image'" in caplog.text
    put(tmp_path)
    assert served(load(tmp_path, "a.csv", image_column="image")) == [(10, "a"), (20, "b")]
    assert bytes(load(tmp_path, "a.csv", text="image").dataset[0]["input_ids"].tolist()) == b"10.png"
    assert "input_ids" in load(tmp_path, "b.csv", "text,label\n10.png,a\n20.png,b\n").dataset[0]


def test_class_folders_stay_unless_the_metadata_labels_them_otherwise(tmp_path, caplog):
    for shade, label in PETS:
        put(tmp_path / "a" / label, shades=(shade,))
    before = load(tmp_path, "a").fingerprint
    write(tmp_path, "a/metadata.csv", CSV)
    assert load(tmp_path, "a").fingerprint == before
    assert "To serve the columns of metadata.csv instead" in caplog.text
    assert served(load(tmp_path, "a/metadata.csv")) == served(load(tmp_path, "a", label="label")) == PETS
    write(tmp_path, "a/metadata.csv", CSV.replace("10.png,dog", "10.png,fox"))
    assert served(load(tmp_path, "a")) == [(10, "fox"), *PETS[1:]]
    assert "the labels are those of metadata.csv, not the folders" in caplog.text
    write(tmp_path, "a/metadata.csv", CSV.replace("10.png,dog", "10.png,fox").replace("label", "tags"))
    assert load(tmp_path, "a").fingerprint == before


@pytest.mark.parametrize("training", ["folders", "table", "table/metadata.csv"])
@pytest.mark.parametrize("validation", ["val-folders", "val-table"])
def test_label_ids_are_shared_between_any_two_layouts(tmp_path, training, validation):
    for shade, label in PETS:
        put(tmp_path / "folders" / label, shades=(shade,))
    put(tmp_path / "table")
    write(tmp_path, "table/metadata.csv", CSV)
    put(tmp_path, "val-folders/dog/{}.png", (50,))
    put(tmp_path, "val-table/{}.png", (50,))
    write(tmp_path, "val-table/metadata.csv", "file_name,label\n50.png,dog\n")
    val = load(tmp_path, validation, labels_from=str(tmp_path / training))
    assert (val.labels.tolist(), val.label_names) == ([1], ["cat", "dog"])
    assert len(mix({"a": load(tmp_path, training), "b": val}, {"a": 1, "b": 1}).dataset) == 5


@pytest.mark.parametrize("options", [{}, {"resize": 4}, {"image_column": "image"}])
@pytest.mark.parametrize("kept", ["bytes", "struct", "path"])
def test_parquet_with_an_image_column(tmp_path, kept, options):
    put(tmp_path)
    cells = [{"bytes": None if kept == "path" else png(shade), "path": f"{shade}.png"} for shade, _ in PETS]
    features = {"info": {"features": {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}}}
    images = [cell["bytes"] for cell in cells] if kept == "bytes" else cells
    parquet(tmp_path / "a.parquet", {"image": images, "label": [0, 1, 0, 1]}, {"huggingface": json.dumps(features)})
    pipeline = load(tmp_path, "a.parquet", **options)
    assert (served(pipeline), pipeline.label_names) == (PETS, ["dog", "cat"])


def test_parquet_captions_and_a_row_with_no_image(tmp_path, caplog):
    parquet(tmp_path / "a.parquet", {"image": [png(10), None, png(30)], "text": ["one", "two", "three"]})
    assert re.search(r"row 2: column 'image'.*--on-error skip", refusal(tmp_path, "a.parquet"))
    assert served(load(tmp_path, "a.parquet", on_error="skip")) == [(10, "one"), (30, "three")]
    assert "Bad rows skipped: 1" in caplog.text


def test_the_fingerprint_follows_the_rows_the_images_and_the_options(tmp_path):
    for name in "ab":
        put(tmp_path / name)
        write(tmp_path / name, "metadata.csv", CSV)
    found = [load(tmp_path, "a").fingerprint, load(tmp_path, "a", flip=True).fingerprint]
    assert load(tmp_path, "b", cache_samples=True).fingerprint == found[0]
    write(tmp_path, "a/10.png", png(11))
    write(tmp_path, "b/metadata.csv", CSV.replace("cat", "fox"))
    assert len({*found, load(tmp_path, "a").fingerprint, load(tmp_path, "b").fingerprint}) == 4


@pytest.mark.parametrize("splits", [("train", "val"), ("Testing", "Training"), ("train2017", "val2017"), ("train",)])
def test_splits_are_not_classes_and_each_advice_works(tmp_path, splits):
    for split in splits:
        put(tmp_path / "a" / split, shades=(10,))
    message = refusal(tmp_path, "a")
    assert re.search("holds the splits .*--label ''.*--labels-from", message)
    assert served(load(tmp_path, re.search(r"such as (\S+)\. ", message)[1], label="")) == [10]
    names = write(tmp_path, "names.txt", "\n".join(splits))
    assert served(load(tmp_path, "a", labels_from=str(names))) == [(10, split) for split in splits]


def test_a_class_may_be_a_train(tmp_path, caplog):
    for name in ("test_tube", "train", "train_station"):
        put(tmp_path / "a" / name, shades=(10,))
    assert (load(tmp_path, "a").labels.tolist(), caplog.text) == ([0, 1, 2], "")


@pytest.mark.parametrize("names", [list(map(str, range(12))), ["1", "2", "3"], ["00", "01", "03"]])
def test_numbered_folders_get_a_warning_whose_command_gives_their_numbers(tmp_path, caplog, names):
    for name in names:
        put(tmp_path / "a" / name, shades=(int(name),))
    assert load(tmp_path, "a").label_names == sorted(names)
    command, file = re.search(r"run `(.*)`, and set --labels-from (\S+)\.\n", caplog.text).groups()
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    caplog.clear()
    pipeline = load(tmp_path, "a", labels_from=str(tmp_path / file))
    assert (pipeline.labels.tolist(), caplog.text) == ([shade for shade, _ in served(pipeline)], "")


@pytest.mark.parametrize("names", [["0", "1"], ["00", "01"], ["2019", "2020"]])
def test_numbers_that_are_their_ids_or_no_ids_get_no_warning(tmp_path, caplog, names):
    for name in names:
        put(tmp_path / "a" / name, shades=(10,))
    assert (load(tmp_path, "a").labels.tolist(), caplog.text) == ([0, 1], "")


@pytest.mark.parametrize(
    ("training", "plain"),
    [
        ({"random_resized_crop": 7}, {"resize": 8, "center_crop": 7}),
        ({"resize": 12, "crop": 8}, {"resize": 12, "center_crop": 8}),
        ({"resize": 8}, {"resize": 8}),
    ],
)
@pytest.mark.parametrize(("source", "cached"), [("a", False), ("a", True), ("a.csv", True), ("a.parquet", False)])
def test_held_out_images_are_not_augmented(tmp_path, source, cached, training, plain):
    files = {f"a/{'xy'[seed // 3]}/{seed}.png": encoded(noise(20, 16, seed), "PNG") for seed in range(6)}
    for name, data in files.items():
        write(tmp_path, name, data)
    write(tmp_path, "a.csv", "image,label\n" + "".join(f"{name},{name[2]}\n" for name in files))
    parquet(tmp_path / "a.parquet", {"image": list(files.values()), "label": [name[2] for name in files]})
    train, val = serve(
        tmp_path, source, holdout=0.34, flip=True, **training, **{"cache_samples": True} if cached else {}
    ).values()
    whole = load(tmp_path, "a", **plain).dataset

    def draws(dataset, index):
        random.seed(0)
        return {
            (one["pixel_values"].numpy().tobytes(), int(one["labels"])) for one in (dataset[index] for _ in range(6))
        }

    assert sorted([*train.dataset.indices, *val.dataset.indices]) == list(range(6))
    assert [draws(val.dataset, at) for at in range(2)] == [draws(whole, index) for index in val.dataset.indices]
    assert len(draws(train.dataset, 0)) > 1
    assert train.label_names == val.label_names == val.attributes["classes"] == ["x", "y"]


def test_all_captions_of_an_image_are_on_one_side(tmp_path, caplog):
    put(tmp_path / "a", shades=range(8))
    write(tmp_path, "a/metadata.jsonl", [{"file_name": f"{at % 8}.png", "text": f"caption {at}"} for at in range(24)])
    train, val = ([shade for shade, _ in served(side)] for side in serve(tmp_path, "a", holdout=0.25).values())
    assert (len(train), len(val), set(train) & set(val)) == (18, 6, set())
    assert "8 images have several rows" in caplog.text


def test_all_rows_that_hold_one_image_are_on_one_side(tmp_path):
    columns = {"image": [png(at % 8) for at in range(24)], "text": [f"caption {at}" for at in range(24)]}
    parquet(tmp_path / "a.parquet", columns)
    train, val = ([shade for shade, _ in served(side)] for side in serve(tmp_path, "a.parquet", holdout=0.25).values())
    assert (len(train), len(val), set(train) & set(val)) == (18, 6, set())


def test_labelled_texts_are_not_given_up_for_the_images_beside_them(tmp_path, caplog):
    columns = {"text": ["good", "bad"], "label": ["a", "b"]}
    parquet(tmp_path / "plain.parquet", columns)
    parquet(tmp_path / "a.parquet", {"thumbnail": [png(10), png(20)], **columns})
    write(tmp_path, "metadata.csv", "file_name,text,label\n10.png,good,a\n20.png,bad,b\n")
    assert len({load(tmp_path, name).fingerprint for name in ("plain.parquet", "a.parquet", "metadata.csv")}) == 1
    assert "To serve them, set --image-column 'thumbnail'" in caplog.text
    assert served(load(tmp_path, "a.parquet", image_column="thumbnail")) == [(10, "a"), (20, "b")]


def test_no_row_gets_the_image_of_that_name_in_another_split(tmp_path, caplog):
    put(tmp_path / "train/images")
    write(tmp_path, "a.csv", "image,label\nval/images/10.png,dog\ntrain/images/20.png,cat\n")
    assert "1 of the 2 rows" in refusal(tmp_path, "a.csv", images=str(tmp_path / "train/images"))
    write(tmp_path, "a.csv", "image,label\nday1/images/10.png,dog\nday2/images/10.png,cat\n")
    assert "both would be one file" in refusal(tmp_path, "a.csv", images=str(tmp_path / "train/images"))
    put(tmp_path / "half/test")
    load(tmp_path, "half/train.csv", CSV)
    assert "train.csv is joined to the images in 'test'" in caplog.text


def test_a_lone_folder_that_labels_from_names_stays_a_class_beside_a_table(tmp_path):
    put(tmp_path / "val/dog")
    options = {"labels_from": str(write(tmp_path, "names.txt", "cat\ndog\n"))}
    before = load(tmp_path, "val", **options).fingerprint
    write(tmp_path, "val/predictions.csv", CSV)
    pipeline = load(tmp_path, "val", **options)
    assert (pipeline.labels.tolist(), pipeline.fingerprint) == ([1] * 4, before)
    (tmp_path / "val/dog").rename(tmp_path / "val/images")
    assert served(load(tmp_path, "val", **options)) == PETS
