"""`cache_samples`: the same bytes as without it, from one decode, and never those of an earlier file."""

import gc
import os
import random
import shutil

import pytest
from PIL import Image, ImageFile

from batchwire.errors import SettingsError
from batchwire_server.caching.folder import bounds
from batchwire_server.config.targets import parse_targets
from batchwire_server.sources.images import cache, decoder
from batchwire_server.sources.registry import DatasetConfig, load_source
from tests.support import web
from tests.support.files import load, write
from tests.support.images import encoded, noise, of_every_kind
from tests.support.shards import tar

FILES = {**of_every_kind(), "large.jpg": encoded(noise(203, 301), orientation=6), "small.jpg": encoded(noise(9, 7))}
BAD = {"cut.jpg": FILES["large.jpg"][:-50], "empty.jpg": b""}
OPTIONS = [
    {"random_resized_crop": 12},
    {"random_resized_crop": 30},
    {"resize": 20, "random_resized_crop": 12},
    {"resize": 20},
    {"resize": 20, "center_crop": 12},
    {"resize": 20, "crop": 12},
    {"crop": 12},
    {"center_crop": 12},
]


@pytest.fixture(autouse=True)
def _no_file_is_too_new(monkeypatch):
    monkeypatch.setattr(cache, "_FINE_TICK_NS", -1)
    monkeypatch.setattr(cache, "_COARSE_TICK_NS", -1)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that were opened as images."""
    names, opened = [], decoder.opened
    monkeypatch.setattr(decoder, "opened", lambda path, *rest: names.append(os.path.basename(path)) or opened(path))
    return names


def fill(folder, files):
    for name, data in files.items():
        write(folder, f"photos/a/{name}", data)


def epoch(pipeline, seed=0):
    """Each sample's shape and bytes, or its error."""
    random.seed(seed)
    found = []
    for index in range(len(pipeline.dataset)):
        try:
            pixels = pipeline.dataset[index]["pixel_values"].numpy()
            found.append((pixels.shape, pixels.tobytes()))
        except SettingsError as error:
            found.append(str(error))
    return found


def flat(shade):
    return encoded(Image.new("L", (4, 4), shade), "BMP")


def shades(pipeline):
    return [one[1][0] for one in epoch(pipeline)]


def test_all_options_give_the_plain_bytes_from_one_cache_folder(tmp_path, decoded):
    fill(tmp_path, FILES | BAD)
    for options in OPTIONS:
        plain = load(tmp_path, "photos", flip=True, **options)
        cached = load(tmp_path, "photos", flip=True, cache_samples=True, **options)
        assert epoch(cached) == epoch(plain), options
        expected = epoch(plain, 1)
        decoded.clear()
        assert epoch(cached, 1) == expected, options
        assert set(decoded) - {"small.jpg"} == set(BAD), options
        assert cached.fingerprint == plain.fingerprint


@pytest.mark.parametrize("options", [{}, {"resize": 10, "keep_shape": True}])
def test_uncut_images_are_kept_across_a_restart(tmp_path, decoded, options):
    fill(tmp_path, {name: FILES[name] for name in ("turned-2.jpg", "grey.jpg", "palette.gif")})
    expected = epoch(load(tmp_path, "photos", flip=True, **options))
    epoch(load(tmp_path, "photos", cache_samples=True, **options))
    again = load(tmp_path, "photos", cache_samples=True, flip=True, **options)
    decoded.clear()
    assert (epoch(again), decoded) == (expected, [])


def test_a_file_that_changes_while_it_is_served_is_read_again(tmp_path):
    fill(tmp_path, {f"{number}.bmp": flat(number) for number in range(3)})
    folder, linked = tmp_path / "photos/a", [write(tmp_path, f"{shade}.bmp", flat(shade)) for shade in (3, 13)]
    (folder / "3.bmp").symlink_to(linked[0])
    pipeline = load(tmp_path, "photos", cache_samples=True)
    assert shades(pipeline) == [0, 1, 2, 3]

    before = (folder / "0.bmp").stat()
    while (folder / "0.bmp").stat().st_ctime_ns == before.st_ctime_ns:  # Until the disk's clock has moved on.
        (folder / "0.bmp").write_bytes(flat(10))
        os.utime(folder / "0.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    write(tmp_path, "new.bmp", flat(11)).replace(folder / "1.bmp")
    (folder / "3.bmp").unlink()
    (folder / "3.bmp").symlink_to(linked[1])
    assert shades(pipeline) == shades(pipeline) == [10, 11, 2, 13]

    (folder / "2.bmp").unlink()
    with pytest.raises(SettingsError, match=r"2\.bmp cannot be read"):
        pipeline.dataset[2]


def test_a_file_that_has_just_changed_is_not_kept(tmp_path, monkeypatch, decoded):
    fill(tmp_path, {"0.bmp": flat(7)})
    monkeypatch.setattr(cache, "_FINE_TICK_NS", 10**15)
    monkeypatch.setattr(cache, "_COARSE_TICK_NS", 10**15)
    pipeline = load(tmp_path, "photos", cache_samples=True, resize=2)
    assert (shades(pipeline), shades(pipeline), decoded) == ([7], [7], ["0.bmp"] * 2)


def test_added_and_removed_files_shift_no_pixels_and_leave_no_old_store(tmp_path):
    fill(tmp_path, {"1.bmp": flat(1), "2.bmp": flat(2)})
    assert shades(load(tmp_path, "photos", cache_samples=True)) == [1, 2]
    fill(tmp_path, {"0.bmp": flat(0)})
    assert shades(load(tmp_path, "photos", cache_samples=True)) == [0, 1, 2]
    (tmp_path / "photos/a/1.bmp").unlink()
    gc.collect()
    assert shades(load(tmp_path, "photos", cache_samples=True)) == [0, 2]
    assert len(list(tmp_path.glob("cache/samples/*/records"))) == 1


def test_a_small_cache_keeps_its_first_images(tmp_path, monkeypatch, decoded):
    fill(tmp_path, {f"{number}.jpg": encoded(noise(100, 100, number)) for number in range(6)})
    monkeypatch.setitem(bounds, tmp_path / "cache", 0.1)
    expected = epoch(load(tmp_path, "photos", random_resized_crop=20))
    pipeline = load(tmp_path, "photos", random_resized_crop=20, cache_samples=True)
    assert epoch(pipeline) == expected
    decoded.clear()
    assert (epoch(pipeline), decoded) == (expected, ["3.jpg", "4.jpg", "5.jpg"])


def test_a_remote_folder_is_cached_until_it_changes(tmp_path, decoded):
    with web.web_server(tmp_path / "site") as site:

        def remote():
            config = DatasetConfig(source=f"{site.with_password}/photos", resize=2, cache_samples=True)
            return load_source(config, tmp_path / "cache")

        fill(tmp_path / "site", {"0.bmp": flat(5)})
        assert (shades(remote()), shades(remote()), decoded) == ([5], [5], ["0.bmp"])
        shutil.rmtree(tmp_path / "site/photos")
        fill(tmp_path / "site", {"0.bmp": flat(6) + b"longer"})
        assert shades(remote()) == [6]


@pytest.mark.parametrize(("name", "stream"), [("a.csv", None), ("a.csv", True), ("a.tar", None)])
def test_other_files_refuse_it(tmp_path, name, stream):
    content = tar([("0.bmp", flat(0))]) if name == "a.tar" else "text\na\n"
    with pytest.raises(SettingsError, match=r"no use for --cache-samples\. Only image files"):
        load(tmp_path, name, content, stream=stream, cache_samples=True)


def test_python_code_is_sent_to_its_own_option():
    with pytest.raises(SettingsError, match=r"--cache-samples .* Pipeline\(\.\.\., cache=True\)"):
        parse_targets(["app.py:train"], {"cache_samples": True})


def test_a_truncated_file_is_served_only_while_pillow_is_told_to_load_it(tmp_path, monkeypatch):
    fill(tmp_path, {"cut.jpg": BAD["cut.jpg"]})
    pipeline = load(tmp_path, "photos", cache_samples=True, random_resized_crop=8)
    with monkeypatch.context() as lenient:
        lenient.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        assert epoch(pipeline) == epoch(load(tmp_path, "photos", random_resized_crop=8))
    with pytest.raises(SettingsError, match="truncated"):
        pipeline.dataset[0]
