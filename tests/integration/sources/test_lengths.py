"""Batching by length on real text, with lengths from a file and from the workers, and the cache of the latter."""

import csv

import pytest

from batchwire import RemoteLoader
from batchwire.errors import SettingsError
from tests.support import Server, real_data
from tests.support.files import write
from tests.support.loading import padding_share

BANKING = """
import csv
import numpy as np
from batchwire_server import PadCollate, Pipeline

with open({path!r}, newline="", encoding="utf-8") as file:
    texts = [row["text"] for row in csv.DictReader(file)]
words = [{{"input_ids": [1, *map(len, text.split()), 2]}} for text in texts]
measured = Pipeline(words, collate_fn=PadCollate())
rounded = Pipeline(words, collate_fn=PadCollate(multiple=8, max_length=48))
by_function = Pipeline(
    texts, lengths=lambda text: len(text.encode()), collate_fn=lambda texts: PadCollate()(
        [{{"input_ids": list(text.encode())}} for text in texts]
    )
)
lengths = np.random.default_rng(0).lognormal(4.3, 0.7, 100_000).clip(4, 512).astype(int)
tokens = np.ones(512, np.int64)
skewed = Pipeline([tokens[:length] for length in lengths], lengths=lengths, collate_fn=PadCollate())
"""
# Each of these keeps its fingerprint whatever happens to its lengths, and notes every sample that is loaded.
COUNTED = """
from pathlib import Path
from batchwire_server import PadCollate, Pipeline

later = Path("later").exists()

class Counted:
    def __init__(self, name):
        self.name = name
    def __len__(self):
        return 3000
    def __getitem__(self, index):
        with open(f"{self.name}.loads", "a") as file:
            file.write(".")
        if self.name == "healed" and index == 1234:
            return {"input_ids": [1] * 90} if later else None
        return {"input_ids": [1] * (1 + index % 20) * (1 + (later and self.name == "changed"))}

for name in ("same", "changed", "healed", "damaged", "deleted", "renamed", "unwritable"):
    fingerprint = "v2" if later and name == "renamed" else "v1"
    globals()[name] = Pipeline(Counted(name), collate_fn=PadCollate(), fingerprint=fingerprint, on_error="skip")
"""
COUNTED_NAMES = ("same", "changed", "healed", "damaged", "deleted", "renamed", "unwritable")


@pytest.fixture(scope="module")
def banking(tmp_path_factory):
    path = real_data("banking77/train.csv")
    app = write(tmp_path_factory.mktemp("banking"), "app.py", BANKING.format(path=str(path)))
    with Server(
        f"file={path}", *(f"{app}:{name}" for name in ("measured", "rounded", "by_function", "skewed"))
    ) as server:
        yield server


def masks_and_batches(loader):
    epoch = [(batch["attention_mask"], loader.last.indices) for batch in loader]
    assert sorted(index for _, indices in epoch for index in indices) == list(range(10_003))
    return [mask for mask, _ in epoch], {frozenset(indices) for _, indices in epoch}


@pytest.mark.parametrize("name", ["file", "measured", "by_function"])
def test_buckets_of_32_are_at_most_3_percent_padding_and_new_each_epoch(banking, name):
    with RemoteLoader(banking.url, name, batch_size=32, shuffle=True, bucket=True) as loader:
        (masks, first), (later_masks, second) = (masks_and_batches(loader) for _ in range(2))
    print(name, padding_share(masks), padding_share(later_masks))
    assert max(padding_share(masks), padding_share(later_masks)) <= 0.03
    assert len(first & second) < len(first) / 20


@pytest.mark.parametrize("name", ["file", "measured", "rounded", "by_function"])
def test_a_budget_is_never_passed_and_gives_every_epoch_one_length(banking, name):
    with RemoteLoader(banking.url, name, max_tokens=1024, shuffle=True) as loader:
        steps = len(loader)
        for _ in range(2):
            masks, _ = masks_and_batches(loader)
            sizes = [mask.numel() for mask in masks]
            assert (len(masks), max(sizes) <= 1024, sum(sizes) > 0.9 * 1024 * steps) == (steps, True, True)


def test_a_batch_size_also_caps_the_rows(banking):
    with RemoteLoader(banking.url, "measured", max_tokens=1024, batch_size=50) as loader:
        masks, _ = masks_and_batches(loader)
    assert max(map(len, masks)) == 50
    assert max(mask.numel() for mask in masks) <= 1024


@pytest.mark.parametrize("options", [{"batch_size": 32, "bucket": True}, {"max_tokens": 2048}])
def test_the_ranks_of_a_step_get_batches_of_similar_cost(banking, options):
    costs = []
    for rank in range(4):
        with RemoteLoader(banking.url, "file", shuffle=True, rank=rank, world_size=4, **options) as loader:
            costs.append([batch["input_ids"].numel() for batch in loader])
    slowest = sum(map(max, zip(*costs, strict=True)))
    assert sum(map(sum, costs)) > 0.95 * 4 * slowest


def test_a_sample_past_the_budget_is_named(banking):
    with real_data("banking77/train.csv").open(newline="", encoding="utf-8") as file:
        sizes = [len(row["text"].encode()) for row in csv.DictReader(file)]
    message = rf"Sample {sizes.index(max(sizes))} is {max(sizes)} tokens.*--max-length"
    with RemoteLoader(banking.url, "file", max_tokens=400) as loader, pytest.raises(SettingsError, match=message):
        next(iter(loader))


def test_buckets_on_the_lengths_of_the_pad_benchmark_are_at_most_3_percent_padding(banking):
    with RemoteLoader(banking.url, "skewed", batch_size=32, shuffle=True, bucket=True) as loader:
        assert padding_share([mask for _, mask in loader]) <= 0.03


def loads_to_plan(server, name):
    log = server.cwd / f"{name}.loads"
    before = log.stat().st_size
    with RemoteLoader(server.url, name, max_tokens=200) as loader:
        assert len(loader)
    return log.stat().st_size - before


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counted")
    write(folder, "app.py", COUNTED)
    with Server(*(f"app.py:{name}" for name in COUNTED_NAMES), "--cache-dir", "cache", cwd=folder) as server:
        assert [loads_to_plan(server, name) for name in COUNTED_NAMES] == [3000] * len(COUNTED_NAMES)
        server.stop()
        entries = {path.name.partition("-")[0]: path for path in (folder / "cache/lengths").iterdir()}
        entries["deleted"].unlink()
        entries["damaged"].write_bytes(entries["damaged"].read_bytes()[:-8] + b"\1" * 8)
        entries["unwritable"].unlink()
        entries["unwritable"].mkdir()
        (folder / "later").touch()
        yield server.start()


def test_a_restart_measures_only_a_few_samples_again(restarted):
    assert 0 < loads_to_plan(restarted, "same") <= 256
    assert loads_to_plan(restarted, "same") == 0


@pytest.mark.parametrize("name", COUNTED_NAMES[1:])
def test_stored_lengths_that_may_be_wrong_are_measured_anew(restarted, name):
    assert loads_to_plan(restarted, name) >= 3000
    with RemoteLoader(restarted.url, name, max_tokens=200) as loader:
        assert max(batch["input_ids"].numel() for batch in loader) <= 200
    assert (f"{name}: the lengths have changed" in restarted.output) == (name in ("changed", "healed"))
    assert not list(restarted.cwd.glob("cache/lengths/*.partial"))
