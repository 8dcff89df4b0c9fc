"""Files, images, packing and mixing keep the promises on ranks, resume and restarts, as does batching by length."""

import json
import random
import shutil
from contextlib import ExitStack, closing
from itertools import islice

import pytest
from PIL import Image

from batchwire import RemoteLoader
from tests.support import Server, assert_same
from tests.support.files import write

CONFIG = """
[datasets.texts]
source = "texts.jsonl"
[datasets.others]
source = "others.jsonl"
[datasets.photos]
source = "photos"
resize = 12
crop = 8
flip = true
[datasets.packed]
source = "texts.jsonl"
pack = 96
[datasets.packed-others]
source = "others.jsonl"
pack = 96
[datasets.mixed]
mix = {texts = 1, others = 2}
[datasets.mixed-rows]
mix = {packed = 3, packed-others = 1}
epoch_size = 70
[datasets.measured]
source = "measured.py:train"
"""
MEASURED = """
from batchwire_server import PadCollate, Pipeline
train = Pipeline([{"input_ids": [row] * (1 + row * 7 % 60)} for row in range(301)], collate_fn=PadCollate())
"""
CASES = {
    "texts": ("texts", {"batch_size": 4}),
    "texts in buckets": ("texts", {"batch_size": 4, "bucket": True}),
    "texts on a budget": ("texts", {"max_tokens": 160}),
    "photos": ("photos", {"batch_size": 2}),
    "packed": ("packed", {"batch_size": 2}),
    "mixed": ("mixed", {"batch_size": 4}),
    "mixed in buckets": ("mixed", {"batch_size": 4, "bucket": True}),
    "mixed on a budget": ("mixed", {"max_tokens": 160}),
    "mixed rows": ("mixed-rows", {"batch_size": 2}),
    "measured in buckets": ("measured", {"batch_size": 4, "bucket": True}),
    "measured on a budget": ("measured", {"max_tokens": 160}),
}
RANKS = 3
STOP = 2


def make_files(folder):
    generator = random.Random(0)
    for name, count in (("texts", 203), ("others", 31)):
        texts = ["".join(generator.choices("abcdef", k=generator.randint(1, 60))) for _ in range(count)]
        write(folder, f"{name}.jsonl", [{"text": text, "label": "ny"[row % 2]} for row, text in enumerate(texts)])
    for number in range(41):
        size = (16, 16 + number % 3 * 4)
        (place := folder / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.frombytes("L", size, generator.randbytes(size[0] * size[1])).save(place / f"{number}.png")
    write(folder, "measured.py", MEASURED)
    write(folder, "batchwire.toml", CONFIG)


def open_loader(server, case, rank=0, world_size=RANKS):
    name, options = CASES[case]
    return RemoteLoader(server.url, name, shuffle=True, seed=5, rank=rank, world_size=world_size, prefetch=1, **options)


def take(loader, batches):
    return [(loader.last.indices, batch) for batch in batches]


def draws(ranks):
    return sorted(index for steps in ranks for indices, _ in steps for index in indices)


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """Each case on a server that is then killed, and a second on a copy of the files, with another cache and pool."""
    old, new = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("new")
    make_files(old)
    shutil.copytree(old, new, dirs_exist_ok=True)
    unbroken, states, carried_on = {}, {}, {}
    with Server("--workers", 2, "--cache-dir", old / "cache", cwd=old) as server, ExitStack() as stack:
        for case in CASES:
            unbroken[case], states[case] = [], []
            for rank in range(RANKS):
                with open_loader(server, case, rank) as loader:
                    unbroken[case].append([take(loader, loader) for _ in range(2)])
                with open_loader(server, case, rank) as loader, closing(iter(loader)) as batches:
                    take(loader, islice(batches, STOP))
                    states[case].append(json.dumps(loader.state_dict()))
        running = {}
        for case in CASES:
            loader = stack.enter_context(open_loader(server, case))
            running[case] = loader, (batches := stack.enter_context(closing(iter(loader))))
            carried_on[case] = take(loader, islice(batches, STOP))
        server.kill()
        server.arguments, server.cwd = ("--workers", 1, "--cache-dir", new / "cache"), new
        server.start()
        for case, (loader, batches) in running.items():
            carried_on[case] += take(loader, batches) + take(loader, loader)
        yield server, unbroken, states, carried_on


@pytest.mark.parametrize("case", CASES)
def test_ranks_take_equal_steps_and_share_out_the_draws(story, case):
    server, unbroken, _, _ = story
    with open_loader(server, case, world_size=1) as alone:
        for epoch in zip(*unbroken[case], strict=True):
            assert len({len(steps) for steps in epoch}) == 1
            assert draws(epoch) == (found := draws([take(alone, alone)]))
            assert "mixed" in case or found == list(range(len(found)))
    first, second = ([indices for indices, _ in steps] for steps in unbroken[case][0])
    assert first != second


@pytest.mark.parametrize("case", CASES)
def test_a_running_loop_goes_on_through_a_restart(story, case):
    _, unbroken, _, carried_on = story
    first, second = unbroken[case][0]
    assert_same(carried_on[case], first + second)


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_resumes_to_the_same_bytes(story, case):
    server, unbroken, states, _ = story
    (state,) = set(states[case])
    for rank, (first, second) in enumerate(unbroken[case]):
        with open_loader(server, case, rank) as loader:
            loader.load_state_dict(json.loads(state))
            assert_same([take(loader, loader) for _ in range(2)], [first[STOP:], second])


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_resumes_on_fewer_ranks(story, case):
    server, unbroken, states, _ = story
    rest = []
    for rank in range(2):
        with open_loader(server, case, rank, 2) as loader:
            loader.load_state_dict(json.loads(states[case][0]))
            rest.append(take(loader, loader))
    assert len(rest[0]) == len(rest[1])
    assert draws(rest) == draws(first[STOP:] for first, _ in unbroken[case])
    if budget := CASES[case][1].get("max_tokens"):
        assert max(batch["input_ids"].numel() for steps in rest for _, batch in steps) <= budget


def test_crops_change_from_one_epoch_to_the_next(story):
    pixels = {}
    for epochs in story[1]["photos"]:
        for indices, batch in epochs[0] + epochs[1]:
            for index, image in zip(indices, batch["pixel_values"], strict=True):
                pixels.setdefault(index, set()).add(image.numpy().tobytes())
    assert sum(len(crops) == 2 for crops in pixels.values()) > 30
