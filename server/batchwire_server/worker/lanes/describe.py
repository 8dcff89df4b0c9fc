"""The description of an iterable dataset, from trials in forked processes. This worker's own copy is never read."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch.distributed

from batchwire.errors import SettingsError
from batchwire.wire import fingerprints
from batchwire_server.forking import Forked
from batchwire_server.ipc.jobs import Description
from batchwire_server.pipeline.definition import Pipeline, has_lanes
from batchwire_server.pipeline.exposure import exposed
from batchwire_server.pipeline.fetcher import Fetcher
from batchwire_server.pipeline.generators import is_unseeded
from batchwire_server.pipeline.reach import held_by, namespace
from batchwire_server.pipeline.streams.keyed import Keyed
from batchwire_server.pipeline.streams.mixed import MixedStream
from batchwire_server.sampling.keys import digest
from batchwire_server.sampling.streams.facts import LaneFacts
from batchwire_server.worker.lanes.trial import FIRST, Reading, Trial, Work, content_of
from batchwire_server.worker.trials.loader_subclasses import check_subclass

_RANKS = ("rank", "global_rank", "process_index", "dp_rank")
_COUNTS = ("world_size", "num_replicas", "num_processes", "num_ranks", "dp_size")
_CONVINCING = 64  # Samples in which two lanes must agree, where the dataset does ask which worker it is.
_MORE = 256, 0.3  # Samples and seconds, whichever ends first.
_FAR = 2**16, 0.5  # The same, in search of the end of lanes that have samples in common.
_GRACE_SECONDS = 2
_NOTHING = Reading([])


class Findings(NamedTuple):
    """What the trials of one iterable pipeline show."""

    facts: LaneFacts
    warnings: list[str]
    notes: list[str]
    fields: dict[str, dict[str, Any]]
    probe: dict[str, str]
    is_lasting: bool = True  # The next start of a server will find the same samples.


def describe_lanes(fetcher: Fetcher, probe: bool) -> Description:
    pipeline = fetcher.pipeline
    found = examine(fetcher.name, pipeline, probe)
    given, content = fingerprints.split(str(pipeline.fingerprint or ""))
    return Description(
        name=fetcher.name,
        # The samples are in the content alone, which says nothing where they do not repeat.
        fingerprint=given or f"0-{digest(b'lanes')}",
        content=content if given else found.facts.content * found.is_lasting,
        defaults=pipeline.defaults.of_iterable(),
        fields=found.fields,
        probe=found.probe,
        label_names=pipeline.label_names,
        on_error=pipeline.on_error,
        has_lengths=False,
        pad_multiple=1,
        max_length=None,
        notes=found.notes,
        warnings=found.warnings,
        slow_epochs=not found.facts.repeats,  # A pass that was begun on speculation could not be found again.
        attributes=exposed(pipeline),
        stream=found.facts,
    )


def examine_parts(name: str, pipeline: Pipeline, probe: bool) -> dict[str, Findings]:
    """For each iterable part of a mix."""
    found = {}
    for key, part in pipeline.dataset.parts.items() if isinstance(pipeline.dataset, MixedStream) else ():
        if has_lanes(part.dataset):
            try:
                found[key] = examine(f"{name}/{key}", part, probe)
            except SettingsError as error:
                raise SettingsError(f"its part {key!r}: {error}") from None
    return found


def examine(name: str, pipeline: Pipeline, probe: bool = True) -> Findings:
    """Refuses a dataset that would lose or repeat samples. Without `probe` it reads none."""
    _check_ranks(pipeline)
    for loader in pipeline.defaults.subclassed:
        check_subclass(Fetcher(name, Pipeline(range(1))), loader)
    facts = LaneFacts(lanes=pipeline.lanes or max(pipeline.defaults.workers, 1), exact=pipeline.exact)
    if pipeline.fingerprint and not pipeline.exact:  # For a source that a trial would use up.
        lanes = 1 if isinstance(pipeline.dataset, Keyed) else facts.lanes
        found = Findings(replace(facts, lanes=lanes, repeats=False), [], [], {}, {})
    elif probe:
        found = _try(name, pipeline, facts)
    else:
        untried = "its first samples took longer than batch_timeout, so nothing shows that it repeats itself."
        found = Findings(replace(facts, may_overlap=facts.lanes > 1), [untried], [], {}, {})
    source = pipeline.dataset.sampler if isinstance(pipeline.dataset, Keyed) else pipeline.dataset
    unseeded = [place.path for place in held_by(source) if is_unseeded(place.value)]
    if unseeded and found.facts.repeats and pipeline.reseed is None:
        found = found._replace(probe={}, is_lasting=False)
        found.warnings.append(
            f"it holds a generator that was made with no seed, {type(source).__name__}{unseeded[0]}. Each start of a "
            "server gives it other draws, so a state from mid-epoch cannot go on exactly after a restart. Give it a "
            "seed, as in .shuffle(seed=0)."
        )
    found.notes.append(f"it is read in {found.facts.lanes} lane{'s' * (found.facts.lanes > 1)}, whatever --workers is")
    return found._replace(warnings=[f"{name}: {warning}" for warning in found.warnings])


def _try(name: str, pipeline: Pipeline, facts: LaneFacts) -> Findings:
    is_keyed = isinstance(pipeline.dataset, Keyed)
    lanes = [(0, 1)] * 3 + [(lane, facts.lanes) for lane in (0, 1) if facts.lanes > 1 and not is_keyed]
    with ExitStack() as stack:
        trials = [stack.enter_context(closing(Forked(partial(Trial, name, pipeline, *one)))) for one in lanes]
        for trial in trials:
            trial.call("first")
        readings: list[Reading] = [trial.answer() or _NOTHING for trial in trials]
        first = readings[2]
        for trial, is_replayed in zip(trials, (True, True, False), strict=False):
            trial.call("work", is_replayed)
        works: list[Work] = [trial.answer() or Work({}, {}) for trial in trials[:3]]
        trials[2].call("again")
        _read_on(trials, readings, [at for at in range(len(trials)) if at != 2], *_MORE)
        if len(readings) > 3 and not _agree(*readings[3:]) and len({*readings[3].marks} & {*readings[4].marks}) > 1:
            _read_on(trials, readings, [0, 3, 4], *_FAR)
        again = trials[2].answer() or _NOTHING
    whole, warnings, notes = readings[0], [], []
    repeats = _agree(whole, readings[1]) and _agree(whole, first)
    facts = replace(facts, repeats=repeats, content=content_of(whole) * repeats)
    if not whole.marks and not whole.ended:
        notes.append(f"no sample could be tried, so the fingerprint covers none ({whole.failure or 'a crash'})")
    if not repeats:
        warnings.append(_unrepeated(facts, is_keyed))
        facts = replace(facts, lanes=1) if is_keyed else facts
    if repeats and (is_keyed or pipeline.defaults.keeps_dataset) and not _agree(first, again):
        if _goes_on(whole, again):
            warnings.append(
                "a second pass goes on where the first stopped, as a one-shot iterator does. Each epoch runs a fresh "
                "copy, and so begins with the same samples. If it should not, start from set_epoch(epoch)."
            )
        elif _can_undo(name, pipeline, first):
            facts = replace(facts, carries_over=True)
        else:
            facts = replace(facts, forgets=True)
    if len(readings) > 3:
        warnings += _check_lanes(pipeline, facts.lanes, whole, *readings[3:])
        is_asked = any(one.was_asked for one in readings[3:])
        facts = replace(facts, may_overlap=not is_asked or _agree(whole, readings[3]))
        if not is_asked and not pipeline.defaults.init_hooks:
            notes.append("it has not asked which worker it is, which is right only if it draws its samples at random")
    probe = {path: one for path, one in works[0].probe.items() if repeats and works[1].probe.get(path) == one}
    if repeats and (unsteady := works[0].probe.keys() & works[1].probe.keys() - probe.keys()):
        warnings.append(
            f"the same samples made another batch under the same seed, in {', '.join(sorted(unsteady)[:8])}. So a "
            "resumed run gets other data. Draw from `random`, NumPy, torch or a generator that is made once."
        )
    if works[2].keeps_state or any(works[2].probe.get(path, one) != one for path, one in probe.items()):
        facts = replace(facts, replays_work=True)
        notes.append("the work on its samples keeps state between batches, so a replay does all of it again")
    return Findings(facts, warnings, notes, works[0].fields, probe)


def _can_undo(name: str, pipeline: Pipeline, first: Reading) -> bool:
    """Whether a pass that was begun can be taken back, so that the next misses no sample."""
    with closing(Forked(partial(Trial, name, pipeline))) as trial:
        trial.call("undone")
        undone = trial.answer()
    return undone is not None and undone.marks == first.marks


def _read_on(trials: list[Forked], readings: list[Reading], chosen: list[int], count: int, seconds: float) -> None:
    """One that dies or hangs keeps the reading that it has."""
    going = [at for at in chosen if readings[at].marks and not (readings[at].ended or readings[at].failure)]
    for at in going:
        trials[at].call("more", count, seconds)
    deadline = time.monotonic() + seconds + _GRACE_SECONDS
    for at in going:
        readings[at] = trials[at].answer(max(0, deadline - time.monotonic())) or readings[at]


def _agree(one: Reading, other: Reading) -> bool:
    """As far as both have been read."""
    short, long = sorted((one, other), key=lambda reading: len(reading.marks))
    return short.marks == long.marks[: len(short.marks)] and not (short.ended and short.marks != long.marks)


def _goes_on(whole: Reading, again: Reading) -> bool:
    rest = whole._replace(marks=whole.marks[FIRST:])
    return not again.drew and (bool(rest.marks) or rest.ended) and _agree(rest, again)


def _unrepeated(facts: LaneFacts, is_keyed: bool) -> str:
    outcome = "raises StateError, unless Pipeline(exact=False) allows" if facts.exact else "begins"
    return (
        f"the same seed gave other {'keys, so one lane loads them all' if is_keyed else 'samples'}. It cannot be "
        f"replayed: a resume or a lost lane {outcome} a fresh pass. Usual causes: a shuffle that is seeded from the "
        "clock, as WebDataset's .shuffle(n) is without seed=, a generator with no seed, or a live source."
    )


def _check_lanes(pipeline: Pipeline, lanes: int, whole: Reading, one: Reading, other: Reading) -> Iterator[str]:
    """Lanes that begin alike may yet part, and lanes that differ may hold the same samples in another order."""
    is_told = one.was_asked or other.was_asked or bool(pipeline.defaults.init_hooks)
    read, ended = min(len(one.marks), len(other.marks)), one.ended and other.ended
    kinds = len(set(one.marks[:read]))
    if not read:
        return
    if is_alike := _agree(one, other) and _agree(one, whole):
        is_sure = (ended and (kinds > 1 or not is_told)) or (kinds > 1 and (not is_told or kinds >= _CONVINCING))
    else:
        is_sure = ended and kinds >= FIRST and sorted(one.marks) == sorted(other.marks) == sorted(whole.marks)
    advice = "Divide its samples by get_worker_info().id and .num_workers, or serve Pipeline(loader, lanes=1)."
    if is_sure:
        raise SettingsError(
            f"Each of its {lanes} lanes yields the same samples, so an epoch would hold every one {lanes} times, as it "
            f"does in a local DataLoader with {lanes} workers. {advice}"
        )
    if is_alike and kinds > 1:
        yield f"its lanes begin with the same {read} samples. If they never part, each comes {lanes} times. {advice}"


def _check_ranks(pipeline: Pipeline) -> None:
    advice = "The server deals batches to the ranks itself, so the other shares would be left out. Serve all of it."
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    ):
        raise SettingsError(f"Its code has joined a process group, by which a dataset may divide itself. {advice}")
    for place in held_by(pipeline.dataset):
        own = {name.lstrip("_"): value for name, value in (namespace(place.value) or {}).items() if type(value) is int}
        if any(name in own for name in _RANKS) and (counts := [name for name in _COUNTS if own.get(name, 1) > 1]):
            path = place.path.removeprefix(".") if isinstance(pipeline.dataset, Keyed) else f"dataset{place.path}"
            raise SettingsError(f"It yields one rank's share: {path} has {counts[0]}={own[counts[0]]}. {advice}")
