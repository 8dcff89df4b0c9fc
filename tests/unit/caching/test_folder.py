"""The bound on the cache folder."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest

from batchwire_server.caching.folder import trim
from batchwire_server.config.targets import parse_targets
from batchwire_server.sessions.planning.stored_lengths import StoredLengths
from batchwire_server.worker.targets import load_targets
from tests.support.files import load, texts, write

HOLDER = """
import sys
from batchwire_server.caching.folder import hold
print(hold(file := open(sys.argv[1], "rb")), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cache(tmp_path):
    """Tables a, b and c of a little over 0.1 MB each, last used in that order, and none in use."""
    for age, name in enumerate("abc"):
        load(tmp_path, f"{name}.txt", f"{name * 99}\n" * 1000)
        os.utime(next(tmp_path.glob(f"cache/tables/{name}-*.arrow")), (age, age))
    gc.collect()
    return tmp_path / "cache"


def kept(cache):
    return "".join(sorted(path.name[0] for path in cache.glob("*/*") if path.suffix != ".lock"))


def test_the_least_recently_used_go_first_whatever_their_kind(cache, tmp_path):
    (lengths := StoredLengths(cache, "lengths", "", 14_000)).write(np.arange(14_000))
    os.utime(lengths.path, (1.5, 1.5))
    load(tmp_path, "a.txt")
    gc.collect()

    for bound, expected in [(None, "abcl"), (1, "abcl"), (0.36, "acl"), (0.25, "ac"), (0.15, "a"), (0, "")]:
        trim(cache, bound)
        assert kept(cache) == expected


def test_a_start_keeps_its_own_tables_and_says_that_they_exceed_the_bound(cache, tmp_path, caplog):
    targets, _ = parse_targets([str(tmp_path / "a.txt"), str(tmp_path / "b.txt")], {})
    inodes = {path.stat().st_ino for path in cache.glob("tables/[ab]-*.arrow")}

    served = load_targets(targets, cache, 0.15)

    assert {path.stat().st_ino for path in cache.glob("tables/*.arrow")} == inodes
    assert texts(served["b"])[0] == "b" * 99
    assert "holds 0.2 MB that is in use" in caplog.text


def test_another_process_holds_an_entry_until_it_is_killed(cache):
    command = [sys.executable, "-c", HOLDER, next(cache.glob("tables/a-*.arrow"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"True\n"
        trim(cache, 0)
        assert kept(cache) == "a"
        holder.kill()

    trim(cache, 0)
    assert kept(cache) == ""


def test_what_a_killed_conversion_left_goes_and_what_others_made_stays(cache, tmp_path):
    key = "0" * 20
    others = ["notes.txt", "tables/mine.arrow", "lengths/a.bin", f"fetched/mine-{key}/a.png", f"more/a-{key}.arrow"]
    for name in others:
        write(cache, name, "not batchwire's")
    (link := cache / f"tables/link-{key}.arrow").symlink_to(tmp_path / "a.txt")
    next(cache.glob("tables/a-*.lock")).with_suffix(".123.partial").write_text("half")

    trim(cache, 0)

    left = {path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock"}
    assert left == {link, *(cache / name for name in others)}
