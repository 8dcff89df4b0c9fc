"""The two loads of the targets that a check makes: one to try an epoch, and one to compare some of its batches."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import uvloop
from rich.progress import Progress

from batchwire.errors import SettingsError
from batchwire.wire.settings import Sampling
from batchwire_server.cli.check.comparisons import Comparisons
from batchwire_server.cli.check.findings import Findings
from batchwire_server.cli.check.streams import StreamTrial
from batchwire_server.cli.check.trial import Limits, Trial
from batchwire_server.config.server import ServerSettings
from batchwire_server.config.targets import Target
from batchwire_server.pool.launch import worker_pool
from batchwire_server.sessions.service import Service

_MISTYPED = re.compile(r"Cannot serve \S+ there is no (file|module) ")  # A mistake in the command, and no finding.


def check_targets(
    targets: Mapping[str, Target], settings: ServerSettings, sampling: Sampling, limits: Limits, progress: Progress
) -> list[Findings]:
    found = {name: Findings(name) for name in targets}

    async def run(left: dict[str, Target]) -> None:
        async with _loaded(left, settings, found) as service:
            if service is None:
                return
            trials = [
                (StreamTrial if one.stream else Trial)(one, sampling, limits) for one in service.datasets().values()
            ]
            for trial in trials:
                found[trial.dataset.name] = trial.findings
                await trial.try_epoch(service, progress)
        # A load of its own, as after a restart: forked workers would share whatever chance decided at import.
        async with _loaded(left, settings, found) as service:
            if service is None:
                return
            comparisons = []
            for trial in (trial for trial in trials if trial.dataset.name in left):
                if isinstance(trial, StreamTrial):
                    await trial.try_resume(service)
                else:
                    comparisons.append(Comparisons(trial, service))
            for one in comparisons:
                await one.of_batches()
            for one in comparisons:  # Last, since it runs later epochs, and a sampler may tell its dataset of them.
                await one.of_order()

    uvloop.run(run(dict(targets)))
    return list(found.values())


@asynccontextmanager
async def _loaded(
    targets: dict[str, Target], settings: ServerSettings, found: Mapping[str, Findings]
) -> AsyncIterator[Service | None]:
    """One refusal stops a whole load, so a refused target is taken out of `targets`, and the rest are retried."""
    while targets:
        async with worker_pool(dict(targets), settings) as pool:
            try:
                await pool.start()
            except SettingsError as error:
                name = next((name for name in targets if str(error).startswith(f"Cannot serve {name!r}:")), None)
                if name is None or _MISTYPED.match(str(error)):
                    raise
                found[name].fault("refused", 0, error)
                del targets[name]
            else:
                service = Service(pool, settings)
                try:
                    yield service
                finally:
                    await service.streamers.close()
                return
    yield None
