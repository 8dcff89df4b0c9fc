"""Contenders that train a small convolutional network on their batches, and time the device."""

import time
from contextlib import closing

import torch
from torch import nn

from tests.benchmarks.contenders.local import WithWorkers
from tests.benchmarks.contenders.remote import Batchwire

_WARM_STEPS = {"cuda": 20, "cpu": 1}
_WIDTH = {"cuda": 128, "cpu": 2}
_CLASSES = 10


class _Training:
    def __init__(self, name, workers, device):
        super().__init__(name, workers)
        self.device, width = device, _WIDTH[device]
        layers = [nn.Conv2d(3, width, 8, 8), nn.ReLU()]
        for _ in range(4):
            layers += [nn.Conv2d(width, width, 3, padding=1), nn.ReLU()]
        self.model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, _CLASSES)).to(
            device
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def check(self, setting):
        with closing(self.batches(**setting)) as stream:
            batches = [next(stream) for _ in range(self.data.checked_batches)]
            self.data.verify([[field.cpu().numpy() for field in batch] for batch in batches])

    def turn(self, setting, seconds, load=None):
        with closing(self.batches(**setting)) as stream:
            for _ in range(_WARM_STEPS[self.device]):
                self._step(*next(stream))
            began, spans = self._now(), []
            while not spans or time.perf_counter() < began + seconds:
                spans.append(self._step(*next(stream)))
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


class Remote(_Training, Batchwire):
    def batches(self, **setting):
        return super().batches(**setting, device=self.device)


class Local(_Training, WithWorkers):
    def settings(self):
        return [setting for setting in super().settings() if setting["send"] == "tensors"]  # Arrays are not pinned.

    def batches(self, **setting):
        for batch in super().batches(**setting, pin_memory=self.device == "cuda"):
            yield [field.to(self.device, non_blocking=True) for field in batch]
