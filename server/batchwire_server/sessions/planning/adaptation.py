"""The way on from a map-style dataset's state after the data has changed, for `strict=False`."""

from dataclasses import replace
from functools import partial
from itertools import accumulate, islice

import numpy as np

from batchwire.errors import StateError
from batchwire.wire import fingerprints
from batchwire.wire.settings import Cursor
from batchwire_server.ipc.jobs import Description, NameEarlier
from batchwire_server.sampling.continuation import Continuation, earlier_parts, served_parts
from batchwire_server.sampling.matching import Matching, are_named, complete_matchings, match
from batchwire_server.sampling.orders import read_order
from batchwire_server.sampling.plan import Epoch, listed_epoch
from batchwire_server.sampling.recipes import Recipe, read_recipe
from batchwire_server.sampling.resolve import Resolved, check_cursor
from batchwire_server.sampling.runs import Run, read_run, split_history
from batchwire_server.sampling.samplers import continued
from batchwire_server.sessions.planning.planner import Planner
from batchwire_server.sessions.planning.threads import in_thread

_MATCHINGS_TRIED = 24  # Against the state's fingerprint. Each loads a few samples.
_OTHER_SAMPLES = "the samples, or the code that makes them. A state knows samples by index: any that moved may repeat"


async def adapt(planner: Planner, dataset: Description, settings: Resolved, cursor: Cursor) -> tuple[Cursor, list[str]]:
    """The cursor in today's data, and what has changed. The service then checks it as it does any other."""
    check_cursor(cursor, seed=settings.seed)
    if cursor.sampler is None:
        return replace(cursor, fingerprint=None), []
    served = split_history(settings.sampler.name)[0]
    run, recipe = read_run(cursor.sampler), read_recipe(served)
    step = _Adaptation(planner, dataset, settings, cursor)
    if run is None or recipe is None:
        adapted = await step.in_other_order()
    elif run.recipe.shuffle != recipe.shuffle:
        raise step.refusal(f"the loader's state has shuffle={run.recipe.shuffle}, and now it is {recipe.shuffle}.")
    else:
        names = dataset.defaults.mix_names if recipe.is_mix else ()
        adapted = await step.in_laps(run.at(cursor.epoch), replace(recipe, names=names), served)
    if not step.is_same_data and not step.explained:
        step.changes.insert(0, _OTHER_SAMPLES)
    return replace(adapted, fingerprint=None), step.changes


class _Adaptation:
    """One cursor, and the data and settings that it is to go on in."""

    def __init__(self, planner: Planner, dataset: Description, settings: Resolved, cursor: Cursor) -> None:
        self._planner, self._dataset, self._settings, self._cursor = planner, dataset, settings, cursor
        self._is_midway = cursor.step > 0 and not cursor.finished
        self.is_same_data = cursor.fingerprint in (None, dataset.fingerprint)
        self.explained = False  # The samples that the state knew are known to be as they were.
        self.changes: list[str] = []

    def refusal(self, reason: str) -> StateError:
        epoch = self._cursor.epoch
        return StateError(
            f"Epoch {epoch} cannot go on, even with strict=False: {reason}\n"
            f"To go on from the next epoch, call set_epoch({epoch + 1}) on a new loader and load no state."
        )

    async def in_laps(self, run: Run, recipe: Recipe, served: str) -> Cursor:
        """For plain passes and mixes, which know each source's place."""
        cursor, matching = self._cursor, await self._match(run, recipe)
        assert cursor.sampler is not None
        if split_history(cursor.sampler)[0] == served and matching == tuple(range(len(recipe.sizes))):
            return await self._in_same_order()
        if cursor.step and cursor.cut is None:
            raise self.refusal("the state counts steps, and does not say how many samples they took.")
        # What batching by length has taken lies all over the epoch, so only its end gives each source one place.
        is_arranged = self._is_midway and cursor.origin is not None and cursor.origin.by_length
        ends = is_arranged or (cursor.step > 0 and cursor.finished)
        stop = run.history.length if ends else min(cursor.consumed, run.history.length) * bool(cursor.step)
        packed = self._dataset.defaults.packed
        going = Continuation(run, recipe, matching, packed if recipe.is_mix else (any(packed),), stop, ends)
        self.changes += going.changes
        needs_history = going.is_needed and (recipe.is_mix or is_arranged or not ends)
        self._use(going.run.text(served) if needs_history else served)
        if not is_arranged:
            return await self._moved()
        adapted = replace(cursor, sampler=self._settings.sampler.name, order=None)
        plan = await self._planner.plan(self._dataset, self._settings, adapted)
        how = run.recipe, recipe, matching
        earlier = partial(in_thread, plan.draws, _earlier_digest, plan.epoch, *how)
        if await self._planner.fact(self._dataset.name, (plan.epoch.digest, *how), earlier) != cursor.order:
            raise self.refusal(
                "it was arranged by length, and a source that it draws from is gone, or its samples' lengths have "
                "changed. Make such a change at the end of an epoch."
            )
        self.changes.append(
            f"epoch {cursor.epoch} was arranged by length, so it goes on as it was, and the changes to weights and "
            f"sources apply from epoch {cursor.epoch + 1}"
        )
        return plan.cursor

    async def in_other_order(self) -> Cursor:
        """For samplers that keep no place but the position in one epoch's order."""
        saved, sampler = split_history(self._cursor.sampler or "")[0], self._settings.sampler
        if saved == split_history(sampler.name)[0]:
            return await self._in_same_order()
        if saved.partition("(")[0] != sampler.name.partition("(")[0]:
            raise self.refusal(f"the loader's state has the sampler {saved}, and now it is {sampler.name}.")
        return await self._reordered(f"the sampler was {saved}, and is {sampler.name}")

    async def _in_same_order(self) -> Cursor:
        """The sampler's name is the same. Its order may still rest on lengths, labels or the user's code."""
        cursor = self._cursor
        if not cursor.step:
            return cursor.at_epoch(cursor.epoch)
        start = Cursor(epoch=cursor.epoch)
        cut = cursor.origin or self._settings.cut
        plan = await self._planner.plan(self._dataset, replace(self._settings, cut=cut, rank=0), start)
        if cursor.order in (None, plan.cursor.order) and cursor.draws in (None, plan.draws):
            return cursor
        return await self._reordered("the order of the epoch, which follows lengths, labels or a sampler's code")

    async def _reordered(self, change: str) -> Cursor:
        sampler = self._settings.sampler
        if self._is_midway and not (sampler.replacement or sampler.kind == "balanced"):
            raise self.refusal(f"its rest would repeat some samples and miss others, after a change of {change}.")
        again = ". It draws with replacement, so the rest of the epoch may hold samples that came before"
        self.changes.append(change + again * self._is_midway)
        return await self._moved()

    async def _moved(self) -> Cursor:
        """The same step and draw in today's order. A finished epoch stays so."""
        cursor = replace(self._cursor, sampler=self._settings.sampler.name)
        if not cursor.step:
            return cursor.at_epoch(cursor.epoch)
        draws = (await self._planner.plan(self._dataset, self._settings, Cursor(epoch=cursor.epoch))).draws
        consumed = draws if cursor.finished else min(cursor.consumed, draws)
        return replace(cursor, consumed=consumed, draws=draws, order=None, cut_step=cursor.step, cut_draw=consumed)

    def _use(self, text: str) -> None:
        served = replace(self._settings.sampler, name=split_history(text)[0], run=None)
        self._settings = replace(self._settings, sampler=continued(served, text))

    async def _match(self, run: Run, recipe: Recipe) -> Matching:
        old, new = earlier_parts(run), served_parts(recipe)
        if not (run.recipe.is_mix or recipe.is_mix):
            return (0,)
        tried = list(islice(complete_matchings(old, new), _MATCHINGS_TRIED))
        in_place = tuple(range(len(new)))
        if self.is_same_data and run.recipe.sizes == recipe.sizes and in_place in tried:
            return in_place
        confirmed = [matching for matching in tried if await self._is_confirmed(run.recipe, matching)]
        if (found := match(old, new, confirmed)) is None:
            raise StateError(
                f"This state knows its sources only by their sizes, {list(run.recipe.sizes)}, and it is not known "
                f"which of today's they are: {dict(new)}. Make one change at a time, and save a state after each. "
                "A state has the sources' names once strict=False has taken it through a change of weights."
            )
        self.explained = found in confirmed
        if not (self.explained or are_named(old, new)):
            self.changes.append(
                "the state's sources have no names, and were matched by size and position: "
                + ", ".join(
                    f"{new[part].name or 'the dataset'} to the one of {one.size:,} samples in place {at + 1}"
                    for at, (one, part) in enumerate(zip(old, found, strict=True))
                    if part is not None
                )
            )
        return found

    async def _is_confirmed(self, earlier: Recipe, matching: tuple[int, ...]) -> bool:
        """Whether these of today's parts, cut to their earlier sizes, have the state's fingerprint."""
        if self._cursor.fingerprint is None or not self._dataset.probe:  # Without one, a sample may kill its worker.
            return False
        names = await self._planner.name_earlier(NameEarlier(self._dataset.name, earlier, matching))
        saved, content = fingerprints.split(self._cursor.fingerprint)
        found = map(fingerprints.split, names)
        return any(name == saved and not fingerprints.differ(content, other) for name, other in found)


def _earlier_digest(epoch: Epoch, old: Recipe, new: Recipe, matching: Matching) -> str:
    """That of an arranged epoch, with each sample under the index that it had before."""
    indices = read_order(epoch.order, 0, len(epoch.order))
    starts, shifts = np.cumsum([0, *new.sizes]), np.zeros(len(new.sizes), np.int64)
    for start, part in zip(accumulate(old.sizes, initial=0), matching, strict=False):
        if part is not None:
            shifts[part] = start - starts[part]
    return listed_epoch(indices + shifts[np.searchsorted(starts, indices, "right") - 1], epoch.bounds).digest
