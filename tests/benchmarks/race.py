"""Contenders side by side: each is tuned, checked, and then timed in turn while the others are idle."""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.benchmarks.child import Child
from tests.benchmarks.processes import ROOT, family, settle
from tests.benchmarks.results import Failed, Skipped

_SWEEP_SHARE = 0.5  # Of a turn's length, for each setting tried.


@dataclass(frozen=True)
class Entrant:
    key: str  # As --only names it.
    label: str
    target: str
    arguments: dict = field(default_factory=dict)
    python: str = sys.executable
    env: dict | None = None


BATCHWIRE = Entrant("batchwire", "batchwire", "remote:Batchwire")
DATALOADER = Entrant("dataloader", "DataLoader", "local:WithWorkers")
NO_WORKERS = Entrant("dataloader-0", "DataLoader, no workers", "local:NoWorkers")
RAW = Entrant("raw", "raw TCP", "raw:Raw")
RELEASE = Entrant("batchwire-release", "batchwire, the last release", "remote:Release")
FILLING = Entrant("batchwire-filling", "batchwire, filling its cache", "vision:Filling")
CACHED = Entrant("batchwire-cached", "batchwire, from its cache", "vision:Cached")
SPDL = Entrant("spdl", "SPDL", "spdl:Spdl")
TF_DATA = Entrant("tf-data", "tf.data service", "tf_service:TfService", python=str(ROOT / ".venv-tf/bin/python"))
PEERS = [
    Entrant("stateful", "StatefulDataLoader", "local:Stateful"),
    Entrant("grain", "Grain", "grain:Grain"),
    SPDL,
    Entrant("ray-data", "Ray Data", "ray_data:RayData"),
    TF_DATA,
]
TOKENIZER = Entrant("tokenizer", "the tokenizer alone", "text:TokenizerAlone")
DATASETS = Entrant("datasets", "datasets", "text:Datasets")
ZEPHON = Entrant("zephon", "Zephon", "zephon:Zephon")
ZEPHON_STOCK = Entrant("zephon-stock", "Zephon, its own tokenizer call", "zephon:Stock")
WEBDATASET = Entrant("webdataset", "WebDataset", "tars:WebDataset")
SHARD_PEERS = [TOKENIZER, DATASETS, ZEPHON, ZEPHON_STOCK, WEBDATASET]
ENTRANTS = [BATCHWIRE, RELEASE, FILLING, CACHED, DATALOADER, NO_WORKERS, *PEERS, RAW, *SHARD_PEERS]


@dataclass
class Lane:
    """An entrant at one setting, under one load. For shards, the load names the corpus."""

    key: str
    label: str
    child: Child
    setting: dict
    load: list | str | None = None
    turns: list[dict] = field(default_factory=list)

    def values(self, figure="rate"):
        return [turn[figure] for turn in self.turns]

    def median(self, figure="rate"):
        return statistics.median(self.values(figure))


def describe(setting):
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in setting.items() if name != "link")


def _run_off(child, finalists, seconds):
    """One short turn is too noisy to choose by, so the best two get two more each, in an order that cancels drift."""
    totals = [0, 0]
    for place in (0, 1, 1, 0):
        totals[place] += _turn(child, finalists[place], seconds)["rate"]
    return finalists[totals[1] > totals[0]]


class Race:
    """What is skipped or fails is noted in `result`, and the others go on."""

    def __init__(self, result, workload, entrants, options):
        self.result, self.options = result, options
        self._workload = workload
        self._entrants = [one for one in entrants if not options.only or one.key in options.only]
        self._children = {}
        self.sweeps = {}  # For each entrant, (rate, setting) from the fastest down.
        self.lanes = {}
        if not self._entrants:
            raise Skipped("--only names none of its contenders")

    def __enter__(self):
        for one in self._entrants:
            if Path(one.python).exists():
                arguments = {"name": self._workload, "workers": self.options.workers, **one.arguments}
                self._children[one.key] = Child(f"contenders.{one.target}", one.python, one.env, **arguments)
            else:
                self.result.skipped[one.label] = "its environment is missing; make bench creates it"
        return self

    def __exit__(self, *_):
        with ThreadPoolExecutor() as pool:
            list(pool.map(Child.close, self._children.values()))

    @contextmanager
    def _noting(self, label, child):
        try:
            yield
        except (Skipped, Failed) as error:
            (self.result.skipped if isinstance(error, Skipped) else self.result.failed)[label] = str(error)
            child.close()
            self._children = {key: one for key, one in self._children.items() if one is not child}
            self.lanes = {key: lane for key, lane in self.lanes.items() if lane.child is not child}

    def _running(self):
        return [(one, self._children[one.key]) for one in self._entrants if one.key in self._children]

    def tune(self, seconds, **fixed):
        """Gives each entrant a lane at its best setting. `fixed` is added to every setting."""
        for one, child in self._running():
            with self._noting(one.label, child):
                self.result.figures.setdefault("versions", {}).update(child.call("version"))
        settle(family()[1:])
        for one, child in self._running():
            with self._noting(one.label, child):
                settings = [{**setting, **fixed} for setting in child.call("settings")]
                best = settings[0]
                if not self.options.quick and len(settings) > 1:
                    tried = [(_turn(child, setting, seconds * _SWEEP_SHARE)["rate"], setting) for setting in settings]
                    self.sweeps[one.key] = sorted(tried, key=lambda pair: -pair[0])
                    best = _run_off(child, [setting for _, setting in self.sweeps[one.key][:2]], seconds * _SWEEP_SHARE)
                self.add(Lane(one.key, one.label, child, best))
        self.result.figures["sweeps"] = self.sweeps

    def add(self, lane):
        with self._noting(lane.label, lane.child):
            lane.child.call("check", setting=lane.setting)
            settle(family(lane.child.pid))
            self.lanes[lane.key] = lane

    def run(self, seconds, rounds=None):
        keys = list(self.lanes)
        for number in range(rounds or self.options.rounds):
            for key in reversed(keys) if number % 2 else keys:
                if lane := self.lanes.get(key):
                    with self._noting(lane.label, lane.child):
                        lane.turns.append(_turn(lane.child, lane.setting, seconds, lane.load))
        self.result.figures["lanes"] = {
            key: {"label": lane.label, "setting": lane.setting, "turns": lane.turns} for key, lane in self.lanes.items()
        }

    def median(self, key, figure="rate"):
        return self.lanes[key].median(figure) if key in self.lanes else None


def _turn(child, setting, seconds, load=None):
    figures = child.call("turn", setting=setting, seconds=seconds, load=load)
    settle(family(child.pid))
    return figures
