"""When a loader asks for palettes, on a clock of the test's own; and the levers that its statistics name."""

import pickle

import pytest

from batchwire import RemoteLoader, SettingsError
from batchwire.stats import Meter
from batchwire.streams.link import Link
from batchwire.wire.frames import Transit

BATCH, GIGABIT = 38_500_000, 125e6


class Run:
    """A steady stream, at the pace of the slowest of the link, the workers and the trainer."""

    def __init__(self, **options):
        self.link, self.now, self.choices = Link(**options), 1.0, [False]

    def go(self, seconds, rate=GIGABIT, workers=0.0, step=0.0):
        end = self.now + seconds
        while self.now < end:
            size = BATCH // 4 if self.link.palette else BATCH
            period = max(size / rate, workers, step)
            self.link.waited(self.now + step, self.now + period)
            self.now += period
            # A slow trainer finds its frames in the socket's buffer.
            self.link.received(size, Transit(self.now - (step < period) * size / rate, self.now, BATCH - size))
            if self.link.palette != self.choices[-1]:
                self.choices.append(self.link.palette)
        return self.choices


@pytest.mark.parametrize("others", [{}, {"workers": 0.2}, {"step": 0.2}, {"workers": 0.3}], ids=str)
def test_a_slow_link_turns_it_on_soon_and_for_good(others):
    run = Run()
    assert run.go(2, **others) == [False, True]
    assert run.go(300, **others) == [False, True]


@pytest.mark.parametrize(
    "setting", [{"workers": 0.5}, {"step": 0.5}, {"step": BATCH / GIGABIT}, {"rate": 3e9}, {"rate": 1.2e9}], ids=str
)
def test_it_stays_off_where_it_would_not_help(setting):
    assert Run().go(60, **setting) == [False]


def test_a_gpu_expands_for_nothing_so_ten_gigabits_are_slow_too():
    assert Run(on_host=False).go(60, rate=1.2e9) == [False, True]
    assert Run(on_host=False).go(60, rate=3e9) == [False]


@pytest.mark.parametrize("change", [{"rate": 2e9, "workers": 0.1}, {"workers": 1}, {"step": 1}], ids=str)
def test_it_goes_off_once_raw_frames_would_fit(change):
    run = Run()
    run.go(10)
    assert run.go(60, **change) == [False, True, False]


def test_a_pause_for_validation_changes_nothing():
    run = Run()
    for _ in range(5):
        run.go(20)
        run.now += 100
    assert run.choices == [False, True]


def test_a_link_that_comes_and_goes_is_followed_ever_more_slowly():
    run = Run()
    for _ in range(20):
        run.go(5)
        run.go(40, rate=2e9, workers=0.1)
    assert 4 < len(run.choices) < 16  # Of the link's 40 changes.


@pytest.mark.parametrize("forced", [False, True])
def test_the_argument_overrules_it_and_is_pickled(forced):
    run = Run(forced=forced)
    run.go(30), run.go(30, rate=9e9)
    assert run.link.palette is forced
    copy = pickle.loads(pickle.dumps(RemoteLoader("http://127.0.0.1:1", "train", palette=forced)))
    assert copy._remote.link.encodings(copy._remote.link.palette) == ("palette",) * forced


def test_the_argument_is_checked():
    with pytest.raises(SettingsError, match="palette must be True, False or None, not 'auto'"):
        RemoteLoader("http://127.0.0.1:1", "train", palette="auto")


def advice(slow, session, palette=None, waited=1.0, **counts):
    totals = {"workers_seconds": slow == "workers", "trainer_seconds": slow == "network"}
    return Meter(waited=waited, _seconds=1.0, **counts).read([{"totals": totals, **session}], palette).advice


def test_advice_on_the_network_follows_what_became_of_the_palette():
    off, on = {"palette": False, "unfit": 0}, {"palette": True, "unfit": 0}
    assert "Try palette=True" in advice("network", off, float_batches=9)
    assert "Leave out palette=False" in advice("network", off, False, float_batches=9)
    assert "Upgrade the server" in advice("network", {}, float_batches=9)
    assert "mixup" in advice("network", on | {"unfit": 5}, float_batches=9)
    assert "palette" not in advice("network", on, float_batches=9, palette_batches=3)
    assert "palette" not in advice("network", on, float_batches=9)  # Only what was made before it has come.
    assert "palette" not in advice("network", off)


def test_advice_on_the_workers_names_the_unused_options():
    for name, text in {"cache": "cache=True", "cache-samples": "--cache-samples"}.items():
        session = {"levers": [name, "of a later release"]}
        assert text in advice("workers", session)
        assert "--random-resized-crop" not in advice("workers", session)
        assert text not in advice("network", session) + advice("workers", session, waited=0) + advice("workers", {})
    assert "--random-resized-crop" in advice("workers", {"levers": ["random-resized-crop"]})
