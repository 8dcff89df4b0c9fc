"""Contenders that train a convolutional network on their batches, and time the device."""

import math
import time
from contextlib import closing
from itertools import repeat

import torch
from torch import nn

from tests.benchmarks.contenders.local import WithWorkers
from tests.benchmarks.contenders.remote import Batchwire
from tests.benchmarks.results import require
from tests.benchmarks.workloads import workload

_WARM_STEPS = {"cuda": 10, "cpu": 1}
_FIRST_WIDTH = {"cuda": 64, "cpu": 2}  # Every width is a multiple of it.
_MOST_WIDTH = 4096
_CLASSES = 10


class Network:
    """Its `width` sets how long a step keeps the device busy, while the trainer's own work stays the same."""

    def __init__(self, device, width=None):
        self.device = device
        self._build(width or _FIRST_WIDTH[device])

    def _build(self, width):
        layers = [nn.Conv2d(3, width, 8, 8), nn.ReLU()]
        for _ in range(4):
            layers += [nn.Conv2d(width, width, 3, padding=1), nn.ReLU()]
        self.model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, _CLASSES))
        self.width, self.optimizer = width, torch.optim.SGD(self.model.to(self.device).parameters(), lr=0.001)

    def calibrate(self, step_seconds):
        """Widens it until a step takes that long on a batch that is on the device. Gives the width and the time."""
        data, unit = workload("large"), _FIRST_WIDTH[self.device]
        batch = [torch.from_numpy(field).to(self.device) for field in data.load(range(data.batch_size))]
        while (seconds := 1 / self.train(repeat(batch), 5 * step_seconds)["rate"]) < step_seconds:
            require(self.width < _MOST_WIDTH, f"The widest network's step takes only {1000 * seconds:.0f} ms.")
            self._build(unit * math.ceil(1.2 * self.width / unit))
        return self.width, seconds

    def train(self, batches, seconds):
        for _ in range(_WARM_STEPS[self.device]):
            self._step(*next(batches))
        began, spans = self._now(), []
        while not spans or time.perf_counter() < began + seconds:
            spans.append(self._step(*next(batches)))
        elapsed = self._now() - began
        busy = sum(start.elapsed_time(end) / 1000 if self.device == "cuda" else end - start for start, end in spans)
        return {"rate": len(spans) / elapsed, "idle_share": 1 - busy / elapsed}

    def _step(self, images, labels):
        start = self._mark()
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(images / 255), labels % _CLASSES).backward()
        self.optimizer.step()
        return start, self._mark()

    def _mark(self):
        """The moment at which the device gets here. Marking it does not make the trainer wait."""
        if self.device != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _now(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def close(self):
        pass


class _Training:
    def __init__(self, name, workers, device, width):
        super().__init__(name, workers)
        self.device, self._network = device, Network(device, width)

    def check(self, setting):
        with closing(self.batches(**setting)) as stream:
            batches = [next(stream) for _ in range(self.data.checked_batches)]
            self.data.verify([[field.cpu().numpy() for field in batch] for batch in batches])

    def turn(self, setting, seconds, load=None):
        with closing(self.batches(**setting)) as stream:
            return self._network.train(stream, seconds)


class Remote(_Training, Batchwire):
    def batches(self, **setting):
        return super().batches(**setting, device=self.device)


class Local(_Training, WithWorkers):
    def settings(self):
        return [setting for setting in super().settings() if setting["send"] == "tensors"]  # Arrays are not pinned.

    def batches(self, **setting):
        for batch in super().batches(**setting, pin_memory=self.device == "cuda"):
            yield [field.to(self.device, non_blocking=True) for field in batch]
