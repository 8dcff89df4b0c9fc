"""The comparisons that follow a trial, on a second load: with the first load, and with the user's own loader."""

import re
from array import array
from collections.abc import Iterable

import numpy as np

from batchwire.errors import BatchwireError, DataError, LimitError, SettingsError
from batchwire.wire.settings import Cursor, Sampling
from batchwire_server.cli.check.trial import Trial, attempt, told
from batchwire_server.ipc import jobs
from batchwire_server.ipc.jobs import MAX_COMPARED_DRAWS, Difference
from batchwire_server.sampling.plan import Draws
from batchwire_server.sessions.service import Service

_CAUSES = (
    "Resumed runs, retries and replicas would get other data. Usual causes: a generator that is made anew with no "
    "seed, as by default_rng(); one that batchwire cannot find, which Pipeline(reseed=...) can seed; state kept "
    "between samples; a transform or collate_fn that changes stored samples in place; the clock; or a set's order."
)
_NOT_BY_CHANCE = ("type", "attribute", "format")
_MOST_PATHS = 16


class Comparisons:
    """The comparisons of one dataset. They add to its trial's findings."""

    def __init__(self, trial: Trial, service: Service) -> None:
        self._trial, self._service, self._findings = trial, service, trial.findings
        self._name = trial.dataset.name
        self._unsteady: dict[int, list[str]] = {}  # The paths that did not repeat, by step.
        self._order_repeats = False
        self._failures: dict[int, str] = {}
        self._differences: list[tuple[int, Difference]] = []

    async def of_batches(self) -> None:
        if (first := self._trial.plan) is None:
            return
        if self._service.dataset(self._name).fingerprint != self._trial.dataset.fingerprint:
            self._not_repeatable(
                "The fingerprint changes from one load to the next, so no checkpoint could be resumed."
            )
        plan = await self._trial.make_plan(self._service)
        if plan is not None and (plan.cursor.order, plan.draws) != (first.cursor.order, first.draws):
            self._not_repeatable("The sampler gives another order for the same seed and epoch.")
        else:
            self._order_repeats = True
        # Last first, so that no batch follows the one that it followed before.
        for draws, frame in sorted(self._trial.kept, reverse=True):
            if frame:
                await self._repeat(draws, frame)
        for draws, _ in sorted(self._trial.kept):
            if draws.step not in self._failures and not await self._compare(draws):
                break
        self._report_repeats()
        self._report_differences()

    async def _repeat(self, draws: Draws, frame: bytes) -> None:
        outcome, _ = await attempt(self._service.pool, jobs.RepeatBatch(self._name, self._trial.job(draws), frame))
        self._findings.remade += 1
        if isinstance(outcome, BatchwireError):
            self._failures[draws.step] = told(outcome)
        elif outcome:
            self._unsteady[draws.step] = outcome
        else:
            self._findings.repeated += 1

    async def _compare(self, draws: Draws) -> bool:
        """Whether the real loader could be run."""
        outcome, _ = await attempt(self._service.pool, jobs.CompareBatch(self._name, self._trial.job(draws)))
        if isinstance(outcome, BatchwireError):
            self._findings.fault("not compared", draws.step, told(outcome))
            return False
        if outcome.failure is not None:
            self._failures[draws.step] = outcome.failure
        if outcome.unsteady:
            self._unsteady.setdefault(draws.step, []).extend(outcome.unsteady)
        self._differences += [(draws.step, one) for one in outcome.differences]
        self._findings.compared += 1
        self._findings.equal += outcome.failure is None and all(one.harmless for one in outcome.differences)
        return True

    async def of_order(self) -> None:
        """Under the served settings, whatever the flags say: those are the real loader's."""
        dataset = self._service.dataset(self._name)
        if self._trial.plan is None or not (self._order_repeats and dataset.has_loader):
            return
        seed = self._trial.plan.settings.seed
        try:
            settings = await self._service.resolve(dataset, Sampling(seed=seed), Cursor())
            plan = await self._service.planner.plan(dataset, settings, Cursor())
        except (DataError, LimitError, SettingsError) as error:
            self._findings.fault("no epoch", 0, error)
            return
        outcome = None
        if max(plan.draws, dataset.defaults.size) <= MAX_COMPARED_DRAWS:
            indices, sizes = array("q"), array("q")
            for draws in plan.batches(0, plan.rank_steps):
                indices.extend(draws.indices)
                sizes.append(len(draws.indices))
            job = jobs.CompareOrder(self._name, seed, np.array(indices, np.int64), np.array(sizes, np.int64))
            outcome, _ = await attempt(self._service.pool, job)
        if outcome is None:
            self._findings.notes.append(f"The order is not compared past {MAX_COMPARED_DRAWS:,} samples or draws.")
        elif isinstance(outcome, BatchwireError):
            self._findings.fault("not compared", -1, told(outcome))
        elif outcome.fault is not None:
            self._findings.fault("order", 0, outcome.fault)
        else:
            self._findings.order = outcome.summary

    def _not_repeatable(self, reason: str) -> None:
        self._findings.fault("not repeatable", -1, f"{reason}\n{_CAUSES}")

    def _report_repeats(self) -> None:
        for step, failure in self._failures.items():
            self._findings.fault("not repeatable", step, f"Only when it is made again: {failure}")
        if self._unsteady:
            found = (path for paths in self._unsteady.values() for path in paths)
            # A batch's own entries are its fields. Those of a list within it are mostly samples.
            paths = _listed((re.sub(r"(?<!^batch)\[\d+\]", "[i]", path) for path in found), _MOST_PATHS)
            steps = ", ".join(map(str, sorted(self._unsteady)))
            self._not_repeatable(f"These fields differ: {paths}. Seen at steps {steps}.")

    def _report_differences(self) -> None:
        unsteady = tuple({_folded(path) for paths in self._unsteady.values() for path in paths})
        alike: dict[object, list[tuple[int, Difference]]] = {}
        for step, one in self._differences:
            by_chance = step in self._failures or _folded(one.path).startswith(unsteady)
            if one.aspect in _NOT_BY_CHANCE or not by_chance:
                sides = (one.own, one.served) if one.aspect == "type" else ()
                alike.setdefault((_folded(one.path), one.aspect, one.method, *sides), []).append((step, one))
        for place, ((step, one), *others) in enumerate(alike.values()):
            told = f"{one.path}: the real loader gives {one.own}, and a trainer gets {one.served}."
            if one.harmless:
                self._findings.notes.append(f"Harmless: {told}")
                continue
            elsewhere = _listed((other.path for _, other in others if other.path != one.path), 3)
            seen = f"First seen at step {step}" + (f"; also at {elsewhere}" if elsewhere else "")
            self._findings.fault("differs", place, f"{told} {seen}.\n{_remedy(one)}")


def _remedy(one: Difference) -> str:
    if one.method:
        return (
            f"{one.method} changes what torch's loader gives, and the server does not run it. Move that work into "
            "collate_fn, or into the training loop."
        )
    if one.unregistered:
        return (
            f"Call batchwire.register({one.unregistered}) in a module that both the server and the trainer import. If "
            "it is registered with functions, make them keep this."
        )
    return (
        "Have collate_fn return this as plain tensors, and rebuild it in the training loop. If it is part of a "
        "registered class, make that class's flatten and unflatten keep it."
    )


def _folded(path: str) -> str:
    """The same for each entry of a list."""
    return re.sub(r"\[\d+\]", "[]", path)


def _listed(paths: Iterable[str], most: int) -> str:
    distinct = list(dict.fromkeys(paths))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most:,} more" if len(distinct) > most else "")
