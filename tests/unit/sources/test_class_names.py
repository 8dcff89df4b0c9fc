"""A list of class names means the same to every kind of source."""

import gzip

import pytest
from PIL import Image

from batchwire import SettingsError
from batchwire_server.sources.registry import DatasetConfig, load_source


@pytest.fixture(params=["tables", "images"])
def labels_with(request, tmp_path):
    """Serves one sample of each class, in this order, with a `labels_from` file."""

    def serve(classes, name, content):
        (tmp_path / name).write_bytes(content)
        source = tmp_path / "photos"
        if request.param == "tables":
            source = tmp_path / "rows.csv"
            source.write_text("text,label\n" + "".join(f"some words,{one}\n" for one in classes), "utf-8")
        for one in classes if request.param == "images" else ():
            (source / one).mkdir(parents=True)
            Image.new("RGB", (2, 2)).save(source / one / "a.png")
        pipeline = load_source(DatasetConfig(source=str(source), labels_from=str(tmp_path / name)), tmp_path / "cache")
        return pipeline.label_names, pipeline.labels.tolist()

    return serve


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "tea \r\n\r\ncafé\t\r\nant"), ("a.JSON", '["tea", "café", "ant"]')]
)
def test_in_any_encoding(labels_with, name, text, encoding):
    assert labels_with(["ant", "café"], name, text.encode(encoding)) == (["tea", "café", "ant"], [2, 1])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", b"[3,1,2]"),
        ("a.json", b'["3", 1, "2"]'),
        ("a.txt", b"3\n1\n2\n"),
        ("a.txt.gz", gzip.compress(b"3\n1\n2")),
    ],
    ids=["numbers", "mixed", "lines", "compressed"],
)
def test_numbers_are_names_whose_place_is_their_id(labels_with, name, content):
    assert labels_with(["1", "2", "3"], name, content) == (["3", "1", "2"], [1, 2, 0])


@pytest.mark.parametrize(
    ("content", "message"), [(b'[1, "ant", "1"]', "lists the class '1' more than once"), (b"[]", "lists no class")]
)
def test_a_list_that_gives_no_one_id_to_a_class_is_refused(labels_with, content, message):
    with pytest.raises(SettingsError, match=message):
        labels_with(["ant"], "a.json", content)


@pytest.mark.parametrize("between", ["\f", "\u2028"])
def test_a_line_break_that_only_some_programs_see_is_refused(labels_with, between):
    with pytest.raises(SettingsError, match="inside a name"):
        labels_with(["ant"], "a.txt", f"bee{between}cat\nant".encode())
