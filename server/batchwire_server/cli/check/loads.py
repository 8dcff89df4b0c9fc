"""The two loads of the targets that a check makes: one to try an epoch, and one to compare some of its batches."""

import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager

import uvloop
from rich.progress import Progress

from batchwire.errors import SettingsError
from batchwire.wire.settings import Sampling
from batchwire_server.cli.check.arguments import how_to_call, without_argument
from batchwire_server.cli.check.comparisons import Comparisons
from batchwire_server.cli.check.findings import Findings
from batchwire_server.cli.check.streams import StreamTrial
from batchwire_server.cli.check.trial import Limits, Trial
from batchwire_server.config.server import ServerSettings
from batchwire_server.config.targets import Target
from batchwire_server.pool.launch import worker_pool
from batchwire_server.sessions.service import Service

_MISTYPED = re.compile(r"Cannot serve \S+ there is no (file|module) ")  # A mistake in the command, and no finding.
_NOT_TAKEN = re.compile(r"Cannot serve \S+ it has no argument '(.*?)' to fix or open")
_NEEDS = re.compile(r"Cannot serve \S+ it needs the argument (.*?)\. Fix it with")

_Found = dict[str, dict[str, Findings]]  # By target, and then by dataset, since a function may give several.


def check_targets(
    targets: Mapping[str, Target], settings: ServerSettings, sampling: Sampling, limits: Limits, progress: Progress
) -> list[Findings]:
    found: _Found = {name: {} for name in targets}

    async def run(left: dict[str, Target]) -> None:
        trials: list[Trial] = []
        async with _loaded(left, settings, found) as service:
            if service is None:
                return
            for target, offer in service.pool.stock.offers.items():
                if offer.failure:
                    _findings(found, target, target).fault("refused", 0, offer.failure)
                elif not offer.datasets:
                    _findings(found, target, target).fault("not tried", 0, how_to_call(offer.missing(()), offer.open))
                for dataset in map(service.dataset, offer.datasets):
                    trials.append(trial := (StreamTrial if dataset.stream else Trial)(dataset, sampling, limits))
                    found[target][dataset.name] = trial.findings
                    await trial.try_epoch(service, progress)
        if not trials:
            return
        # A load of its own, as after a restart: forked workers would share whatever chance decided at import.
        async with _loaded(left, settings, found) as service:
            if service is None:
                return
            comparisons = []
            for trial in trials:
                if (name := trial.dataset.name) not in service.datasets():
                    if _target_of(name, targets) in left:
                        trial.findings.fault("not repeatable", -1, "A second call of its function does not return it.")
                elif isinstance(trial, StreamTrial):
                    await trial.try_resume(service)
                else:
                    comparisons.append(Comparisons(trial, service))
            for one in comparisons:
                await one.of_batches()
            for one in comparisons:  # Last, since it runs later epochs, and a sampler may tell its dataset of them.
                await one.of_order()

    uvloop.run(run(dict(targets)))
    return [findings for datasets in found.values() for findings in datasets.values()]


def _findings(found: _Found, target: str, name: str) -> Findings:
    return found[target].setdefault(name, Findings(name))


def _target_of(name: str, targets: Iterable[str]) -> str | None:
    return max((target for target in targets if f"{name}.".startswith(f"{target}.")), key=len, default=None)


@asynccontextmanager
async def _loaded(targets: dict[str, Target], settings: ServerSettings, found: _Found) -> AsyncIterator[Service | None]:
    """One refusal stops a whole load, so a refused target is taken out of `targets`, and the rest are retried."""
    while targets:
        async with worker_pool(dict(targets), settings) as pool:
            try:
                await pool.start()
            except SettingsError as error:
                _set_aside(error, targets, found)
            else:
                service = Service(pool, settings)
                try:
                    yield service
                finally:
                    await service.streamers.close()
                return
    yield None


def _set_aside(error: SettingsError, targets: dict[str, Target], found: _Found) -> None:
    """Takes out of `targets` what the error refuses. Raises it where the mistake is in the command."""
    named = re.match(r"Cannot serve '(.*?)':", message := str(error))
    if named is None or (target := _target_of(named[1], targets)) is None or _MISTYPED.match(message):
        raise error
    if not_taken := _NOT_TAKEN.match(message):
        if len(targets) == len(found):
            raise error
        # It may have been meant for a function that has been refused.
        targets.update(without_argument(targets, not_taken[1]))
        return
    if needs := _NEEDS.match(message):
        _findings(found, target, target).fault("not tried", 0, how_to_call(needs[1].split(", "), ()))
    else:
        _findings(found, target, named[1]).fault("refused", 0, error)
    del targets[target]
