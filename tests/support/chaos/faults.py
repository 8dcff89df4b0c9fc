"""The faults of the chaos run. Each is a method that returns once the fault has landed and been got over."""

import random
import re
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from tests.support import get_json, is_gone, wait_until
from tests.support.chaos.trainers import PATIENCE, TIMEOUT
from tests.support.faults import wait_until_gone

WORKERS, ACTORS = 3, 2
# Each kind's track and weight. The faults of a track follow one another, and tracks run side by side. Connections have
# a track for each trainer. Kinds that take seconds of CPU are rare.
KINDS = {
    "kill worker": ("server", 15),
    "stop worker": ("server", 4),
    "stop template": ("server", 4),
    "kill template": ("server", 1.5),
    "kill server": ("server", 1.5),
    "cut": ("connection", 19),
    "reset": ("connection", 19),
    "stall": ("connection", 10),
    "slow replica": ("replica", 7),
    "flapping replica": ("replica", 7),
    "stop trainer": ("trainer", 7),
    "full disk": ("disk", 4),
    "kill actor": ("ray", 1),
}
_LOGGED = {
    "workers lost in the middle of a job": r"Replacing a worker \((?:process|Ray actor) [^,)]*, on ",
    "loads whose cache said that it could take no more": r"It takes no more, since",
}


class Fault(NamedTuple):
    kind: str
    track: str
    trainer: object  # Whose connection breaks.
    chance: random.Random


def schedule(count, seed, trainers, with_ray):
    """Every kind once, and the rest by weight."""
    chance = random.Random(seed)
    weights = {kind: weight for kind, (track, weight) in KINDS.items() if with_ray or track != "ray"}
    kinds = [*weights, *chance.choices(list(weights), list(weights.values()), k=max(0, count - len(weights)))]
    chance.shuffle(kinds)
    for kind in kinds[:count]:
        track, trainer = KINDS[kind][0], chance.choice(trainers)
        yield Fault(kind, f"{trainer}" if track == "connection" else track, trainer, random.Random(chance.random()))


class Chaos:
    def __init__(self, servers, trainers, process, disk, crew):
        self._servers, self._trainers, self._process, self._disk, self._crew = servers, trainers, process, disk, crew
        self._main = servers["main"]
        self._on_main = [one for one in trainers if "main" in one.job.servers and not one.job.apart]
        self.logged = Counter()

    def inflict(self, fault):
        time.sleep(fault.chance.uniform(0, 0.05))
        if KINDS[fault.kind][0] == "connection":
            self._break_connection(fault)
        else:
            getattr(self, f"_{fault.kind.replace(' ', '_')}")(fault.chance)

    def count_logged(self, server):
        output = server.output
        self.logged.update({name: len(re.findall(pattern, output)) for name, pattern in _LOGGED.items()})

    def advance(self, trainers, steps=3, excused=lambda trainer: False):
        goals = {trainer: trainer.steps + steps for trainer in trainers}

        def behind():
            return [trainer for trainer, goal in goals.items() if trainer.steps < goal and not excused(trainer)]

        try:
            self._wait(lambda: not behind(), "the trainers to go on")
        except AssertionError as error:
            error.add_note(f"Behind: {behind()}")
            raise

    def _wait(self, condition, what):
        def met():
            self._crew.check()
            return condition() or time.sleep(0.05)  # Many threads wait, and listing processes is dear.

        return wait_until(met, PATIENCE, what)

    def _recover(self):
        """Three faults in a row on one batch would rightly be an error, so the trainers first move on a little."""
        self._workers()
        self.advance(self._on_main, excused=lambda trainer: trainer.troubles)

    @contextmanager
    def _troubling(self, *trainers):
        for trainer in trainers:
            trainer.troubles.append(None)
        yield
        self.advance(trainers)
        for trainer in trainers:
            trainer.troubles.pop()

    def _workers(self):
        """Those of the pool, and lanes."""
        return self._wait(lambda: len(found := self._main.workers()) >= WORKERS and found, "workers")

    def _signal_worker(self, chance, number):
        worker = chance.choice(self._workers())
        with suppress(psutil.NoSuchProcess):
            worker.send_signal(number)
        self._wait(lambda: not worker.is_running(), "the server to reap the worker")
        self._recover()

    def _kill_worker(self, chance):
        self._signal_worker(chance, signal.SIGKILL)

    def _stop_worker(self, chance):
        self._signal_worker(chance, signal.SIGSTOP)

    def _template(self):
        (template,) = [child for child in self._main.children() if not is_gone(child)]
        return template

    def _stop_template(self, chance):
        """A worker dies meanwhile, so that the template is needed."""
        self._template().suspend()
        time.sleep(chance.uniform(0, 0.2))
        self._kill_worker(chance)

    def _kill_template(self, chance):
        family = self._main.children(recursive=True)
        self._template().kill()
        wait_until_gone(family, PATIENCE)
        self._recover()

    def _kill_server(self, chance):
        family = self._main.children(recursive=True)
        self._main.kill()
        wait_until_gone(family, PATIENCE)
        self.count_logged(self._main)
        self._main.start()
        self._recover()

    def _break_connection(self, fault):
        trainer = fault.trainer
        with self._troubling(trainer):
            # Of several replicas the first, which is the faster, or the only one that a streamed dataset is read from.
            armed = trainer.proxies[0].arm(fault.kind, fault.chance.randrange(trainer.job.reach))
            self._wait(lambda: armed.happened, f"a connection of {trainer} to break")

    def _replica(self, chance):
        """The proxies of one replica, and the trainers that read it."""
        trainers, place = [one for one in self._trainers if len(one.proxies) > 1], chance.randrange(2)
        return [one.proxies[place] for one in trainers], trainers

    def _slow_replica(self, chance):
        proxies, trainers = self._replica(chance)
        with self._troubling(*trainers):
            for delay, seconds in (chance.uniform(0.02, 0.6), chance.uniform(0.5, 1.5)), (0, 0):
                for proxy in proxies:
                    proxy.delay = delay
                time.sleep(seconds)

    def _flapping_replica(self, chance):
        proxies, trainers = self._replica(chance)
        with self._troubling(*trainers):
            for limit in (0, None) * chance.randint(2, 5):
                for proxy in proxies:
                    proxy.limit = limit
                    if limit == 0:
                        proxy.drop()
                time.sleep(chance.uniform(0.02, 0.25))

    def _stop_trainer(self, chance):
        """For up to twice its time-out. The others must go on while it holds what memory it can."""
        stopped = [one for one in self._trainers if one.job.apart]
        with self._troubling(*stopped):
            self._process.send_signal(signal.SIGSTOP)
            time.sleep(chance.uniform(0.1, 2 * TIMEOUT))
            self.advance(self._on_main, excused=lambda trainer: trainer.troubles)
            self._process.send_signal(signal.SIGCONT)

    def _full_disk(self, chance):
        """Until the cache has met it, which each load of the targets says once."""
        trainers = [one for one in self._trainers if one.job.dataset == "cached"]

        def is_met():
            with suppress(FileNotFoundError):  # The log of a server that is being started again.
                return "It takes no more" in self._main.output

        for _ in range(100):
            with self._disk.full(self._main):
                self.advance(trainers, chance.randint(5, 20))
                if is_met():
                    return
        raise AssertionError("the cache never met the full disk")

    def _kill_actor(self, chance):
        server = self._servers["ray"]
        self._wait(lambda: get_json(server.url, "/v1/server")["workers"] == ACTORS, "actors")
        actors = []
        for process in server.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                actors += [process] * "".join(process.cmdline()).startswith("ray::BatchwireWorker")
        before = get_json(server.url, "/v1/server")["worker_restarts"]
        chance.choice(actors).kill()
        self._wait(lambda: get_json(server.url, "/v1/server")["worker_restarts"] > before, "the actor to be missed")
        self.advance([one for one in self._trainers if "ray" in one.job.servers])
