"""The record of how a session read each of its epochs, from which any of its batches can be made again."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from batchwire.errors import NotFoundError
from batchwire.wire.messages import SPECULATIVE_STEPS
from batchwire_server.ipc.jobs import Description
from batchwire_server.sampling.samplers import Sampler
from batchwire_server.sessions.session import EpochRead

_MOST_SPANS = 64  # Of a session. Whole epochs in a row take one, unless a user's sampler or the lengths order them.


@dataclass(slots=True)
class _Span:
    """Reading that went on in one way, from a cursor to the end of `last_epoch`."""

    read: EpochRead  # Without the sampler's weights or indices, which would outlive their place in the budget.
    values: "weakref.ref[NDArray[Any]] | None"
    last_epoch: int

    @property
    def way(self) -> tuple[object, ...]:
        dataset, variant, settings, _ = self.read
        return dataset.fingerprint, variant, settings.sampler.name, {**vars(settings), "sampler": None}

    def at(self, epoch: int) -> EpochRead:
        dataset, variant, settings, cursor = self.read
        if self.values is not None:
            if (values := self.values()) is None:
                raise NotFoundError(f"The weights or indices of epoch {epoch}'s sampler were dropped to free memory.")
            settings = replace(settings, sampler=replace(settings.sampler, values=values))
        return EpochRead(dataset, variant, settings, cursor if epoch == cursor.epoch else cursor.at_epoch(epoch))


class Epochs:
    """One session's spans, oldest first. Where two hold a step, the later is the one that the loop has taken."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._has_forgotten = False

    def __bool__(self) -> bool:
        return bool(self._spans)

    def add(self, read: EpochRead) -> None:
        span, cursor = _span(read), read.cursor
        last = self._spans[-1] if self._spans else None
        if last is not None and last.way == span.way:
            began = last.read.cursor
            if last.values is not None and last.values() is None:
                last.values = span.values
            is_within = (began.epoch, began.step) <= (cursor.epoch, cursor.step) and cursor.epoch <= last.last_epoch
            cut = (began.cut_step, began.cut_draw, began.order) if cursor.epoch == began.epoch else (0, 0, None)
            if is_within and (cursor.cut_step, cursor.cut_draw, cursor.order) == cut:
                return  # A reconnection. A stream's earlier place leads to this one.
            if cursor.epoch == last.last_epoch + 1 and not cursor.step and cursor.order is None:
                last.last_epoch += 1
                return
        self._spans.append(span)
        if len(self._spans) > _MOST_SPANS:
            del self._spans[0]
            self._has_forgotten = True

    def find(self, epoch: int | None, step: int | None) -> EpochRead | None:
        """`None` for an epoch that was not read. With no step, the way in which the epoch ended."""
        epoch = self._spans[-1].last_epoch if epoch is None else epoch
        holding = [span for span in self._spans if span.read.cursor.epoch <= epoch <= span.last_epoch]
        for span in reversed(holding):
            if step is None or (span.read.cursor.epoch, span.read.cursor.step) <= (epoch, step):
                return span.at(epoch)
        if self._has_forgotten and epoch <= self._spans[-1].last_epoch:
            raise NotFoundError(f"How epoch {epoch} was read is no longer known: the latest {_MOST_SPANS} are kept.")
        return self._before(holding[0], epoch) if holding else None

    def _before(self, first: _Span, epoch: int) -> EpochRead:
        """For a step before the first that the session asked for in this epoch."""
        earlier = self._spans[: next(at for at, span in enumerate(self._spans) if span is first)]
        if earlier and earlier[-1].last_epoch == epoch - 1 and first.read.cursor.step <= SPECULATIVE_STEPS:
            return earlier[-1].at(epoch)  # The loop took it from its speculative prefetch, which has no session.
        if any(span.way != first.way for span in earlier):
            raise NotFoundError(f"This server knows the session's epoch {epoch} from step {first.read.cursor.step} on.")
        return first.at(epoch)  # Before a resume. The plan refuses it where the cut has changed since.

    def suppose(self, epoch: int, *, earlier_too: bool) -> EpochRead:
        """An epoch that was not read here, as the session's latest settings would give it."""
        last = self._spans[-1]
        is_uniform = all(span.way == last.way for span in self._spans)
        if epoch < last.last_epoch and not (is_uniform and (earlier_too or epoch > self._spans[0].read.cursor.epoch)):
            raise NotFoundError(
                f"This session did not read epoch {epoch} from this server, so its settings there are not known. "
                "After a resume, look at the earlier job."
            )
        return last.at(epoch)


def _bare(sampler: Sampler) -> Sampler:
    return sampler if sampler.values is None else replace(sampler, values=None)


def outline_of(dataset: Description) -> Description:
    """Without what may be large, since it outlives its variant. `Service.same_as` finds it whole."""
    served, named = dataset.defaults, {name: _bare(one) for name, one in dataset.defaults.samplers.items()}
    served = replace(served, sampler=served.sampler and _bare(served.sampler), samplers=named)
    return replace(dataset, defaults=served, fields={}, label_names=None, attributes={}, probe={})


def _span(read: EpochRead) -> _Span:
    if (values := (sampler := read.settings.sampler).values) is None:
        return _Span(read, None, read.cursor.epoch)
    kept = read._replace(settings=replace(read.settings, sampler=_bare(sampler)))
    return _Span(kept, weakref.ref(values), read.cursor.epoch)
