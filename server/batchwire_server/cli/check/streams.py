"""The check of a streamed dataset: its first batches and, on a second load, a resume from the middle of those."""

import hashlib
import io
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from rich.progress import Progress

from batchwire.errors import BatchwireError, StateError, UnavailableError
from batchwire.wire.frames import ENCODINGS
from batchwire.wire.messages import Notice, parse_batch
from batchwire.wire.reader import FrameReader
from batchwire.wire.settings import Cursor
from batchwire_server.cli.check.trial import Trial, told
from batchwire_server.sessions.service import Service
from batchwire_server.sessions.streams.flow import Sent, Skip

_BATCHES = 200  # By default, since a stream may last for days, or for ever.
_REMADE = 16


class StreamTrial(Trial):
    """The trial of one streamed dataset."""

    async def try_epoch(self, service: Service, progress: Progress) -> None:
        findings, total = self.findings, self._limits.batches or _BATCHES
        findings.is_streamed, bar = True, progress.add_task(findings.dataset, total=total)
        self._made: list[tuple[Cursor, bytes]] = []
        try:
            async with aclosing(self._read(service, Cursor(), total, counted=True)) as batches:
                async for made in batches:
                    self._made.append(made)
                    progress.advance(bar)
        except UnavailableError:
            raise
        except BatchwireError as error:
            findings.fault("bad batch", len(self._made), told(error))
        progress.remove_task(bar)
        findings.tried = len(self._made)
        if findings.tried == total and self._limits.batches is None:
            findings.notes.append(f"Stopped after {total} batches. Pass --batches for more.")
        elif not findings.tried and not findings.faults:
            findings.fault("no epoch", 0, "With these settings an epoch has no batch.")

    async def try_resume(self, service: Service) -> None:
        findings, middle = self.findings, len(self._made) // 2
        if not middle:
            return
        expected = self._made[middle : middle + _REMADE]
        try:
            cursor = self._made[middle - 1][0]
            again = [made async for made in self._read(service, cursor, middle + len(expected), counted=False)]
        except UnavailableError:
            raise
        except BatchwireError as error:
            findings.fault("not repeatable" if isinstance(error, StateError) else "bad batch", middle, told(error))
            return
        findings.remade = len(expected)
        findings.repeated = sum(one[1] == other[1] for one, other in zip(expected, again, strict=False))
        if findings.repeated < findings.remade:
            findings.fault(
                "not repeatable",
                middle,
                f"A resume at step {middle} gives other batches than the unbroken run. Usual causes: a generator that "
                "is made with no seed, state that is kept between samples, the clock, or a set's order.",
            )

    async def _read(
        self, service: Service, cursor: Cursor, stop: int, counted: bool
    ) -> AsyncGenerator[tuple[Cursor, bytes]]:
        """The cursor after each batch, and a digest of the batch."""
        findings, dataset = self.findings, service.dataset(self.dataset.name)
        flow = await service.streamers.open(dataset, await service.resolve(dataset, self._sampling, cursor), cursor)
        async with aclosing(flow.results(cursor.step, stop, ENCODINGS)) as items:
            async for item in items:
                if isinstance(item, Skip) and not self._enough:
                    findings.fault("bad sample", -1, f"{item.reason} (skipped when serving)")
                elif isinstance(item, Notice) and item.warning:
                    findings.warnings.append(item.message)
                elif isinstance(item, Sent):
                    if counted:
                        self._count(item)
                    reader = FrameReader(io.BytesIO(bytes(item.payload)).readinto)
                    for place in item.places.places:
                        batch = parse_batch(reader.read())
                        digest = hashlib.blake2b(b"".join([repr((batch.tree, batch.arrays)).encode(), *batch.payloads]))
                        yield (
                            replace(flow.cursor, step=batch.step + 1, consumed=batch.consumed, place=place),
                            digest.digest(),
                        )

    def _count(self, sent: Sent) -> None:
        findings, result = self.findings, sent.result
        findings.samples += result.samples
        for index, reason in result.skipped if not self._enough else ():
            findings.fault("bad sample", index, f"Sample {index} {reason} (skipped when serving)")
