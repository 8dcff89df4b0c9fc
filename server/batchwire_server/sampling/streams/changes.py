"""The way on from a place in yesterday's shards and weights, for `strict=False`. Nothing repeats within a lap."""

from dataclasses import replace
from typing import Any

import numpy as np

from batchwire.errors import StateError
from batchwire.wire.settings import Cursor
from batchwire_server.sampling.streams.chunks import Listing, Pieces, Roster, count_recut, count_resized
from batchwire_server.sampling.streams.facts import MixFacts, ShardFacts, order_digest, parts_of
from batchwire_server.sampling.streams.lane_places import loosened
from batchwire_server.sampling.streams.places import LOOSE, Mark, Place, Position, Rosters


class Served:
    """What a dataset is today."""

    def __init__(self, facts: ShardFacts | MixFacts) -> None:
        self.parts, self.digest = parts_of(facts), order_digest(facts)
        self.sharded = {name: part for name, part in self.parts.items() if isinstance(part, ShardFacts)}
        self._pieces = {name: Pieces(part) for name, part in self.sharded.items()}
        self.weights: Any = None
        if isinstance(facts, MixFacts):
            self.weights = [[draw, dict(zip(facts.parts, weights, strict=True))] for draw, weights in facts.schedule]
        self.rosters = {name: Roster.of(part, self._pieces[name].ids, name) for name, part in self.sharded.items()}
        self.roster = Rosters(self.digest, self.rosters, self.weights).text()

    def pieces(self, name: str, roster: Roster) -> Pieces:
        return Pieces(self.sharded[name], roster.totals) if len(roster.totals) > 1 else self._pieces[name]

    def listings(self, rosters: Rosters) -> dict[str, Listing] | None:
        """`None` where the rosters are of other shards, options or weights."""
        if rosters.digest != self.digest or self.sharded.keys() - rosters.parts.keys():
            return None
        pieces = {name: self.pieces(name, rosters.parts[name]) for name in self.sharded}
        if not all(np.isin(one.ids, rosters.parts[name].ids).all() for name, one in pieces.items()):
            return None
        return {name: Listing(self.sharded[name], one, rosters.parts[name]) for name, one in pieces.items()}


def adapted(served: Served, cursor: Cursor) -> tuple[Cursor, list[str]]:
    if cursor.place is None:
        if cursor.step and not cursor.finished:
            raise StateError(
                "This state is of a dataset that is read by index, and has no place in a stream. Go on from a state "
                "that was saved between two epochs."
            )
        begun = cursor.epoch + cursor.finished
        changes = ["the data is streamed, so each part begins a new lap, and its samples may repeat"]
        return Cursor(epoch=begun, seed=cursor.seed), changes * (cursor.fingerprint is not None)
    was, place = Rosters.read(cursor.roster), Place.read(cursor.place)
    changes = []
    names = _renamed(served, was, changes)
    rosters = {names.get(name, name): roster for name, roster in was.parts.items()}
    at = {names.get(name, name): position for name, position in place.at.items()}
    if new := sorted(served.sharded.keys() - rosters.keys()):
        changes.append(f"parts that are new, and begin their first lap: {new}")
    if was.weights != served.weights:
        changes.append(f"the weights were {_weights(was.weights)}, and are {_weights(served.weights)}")
    block = place.block
    ends = at | {names.get(name, name): position for name, position in (block.ends if block else {}).items()}
    for name in served.parts:
        if (name in rosters) != (name in served.sharded) and name in ends:
            raise StateError(f"The part {name!r} is another kind of dataset than in this state. Give it a new name.")
    redone = {name for name, part in served.sharded.items() if name in rosters and part.recipe != rosters[name].recipe}
    if block is not None:
        counts = {names.get(name, name): count for name, count in block.counts.items()}
        if counts.keys() - (served.parts.keys() - redone):
            left, at, block = block.first + sum(counts.values()) - cursor.consumed, dict(ends), None
            changes.append(f"{left:,} samples that were sorted by length under the former settings are left out")
        else:
            loose = {name: _loosened(ends[name], name in served.sharded) for name in counts}
            block = block._replace(counts=counts, ends=loose, check=LOOSE + block.check.removeprefix(LOOSE))
    for name in served.sharded:
        known = rosters.get(name, served.rosters[name])
        rosters[name] = _brought_up_to_date(served, name, known, ends.get(name, Position()), changes)
        if name in at and name in redone:
            mark = Mark.read(at[name].mark)
            at[name] = Position(mark._replace(after=mark.until))
            changes.append(f"the options that make rows{_within(name)}, so the rest of the current window is left out")
        elif name in at:
            at[name] = _loosened(at[name])
    at |= {name: _loosened(at[name], False) for name in at.keys() & served.parts.keys() - served.sharded.keys()}
    if was.digest != served.digest and not changes:
        changes.append("the size of a window, or the order of the shards")
    text = Rosters(served.digest, rosters, served.weights).text()
    return replace(cursor, place=Place(at, block).text(), roster=text), changes


def _renamed(served: Served, was: Rosters, changes: list[str]) -> dict[str, str]:
    """The name of a dataset that has become a part of a mix, or the reverse, by its shards.

    Parts with two names are never matched, since unlike data may have shards of one name and size.
    """
    pairs = [
        (old, new)
        for old in sorted(was.parts.keys() - served.parts.keys())
        for new in served.sharded.keys() - was.parts.keys()
        if "" in (old, new) and np.isin(served.rosters[new].ids, was.parts[old].ids).any()
    ]
    if len(pairs) > 1:
        raise StateError(
            f"The parts {sorted(old or new for old, new in pairs)} have shards of the same names and sizes, so it is "
            "not known which of them is the dataset. Add or remove one part at a time."
        )
    changes += [f"{new or 'the dataset'!r} goes on from the place of {old or 'the dataset'!r}" for old, new in pairs]
    return dict(pairs)


def _loosened(position: Position, is_sharded: bool = True) -> Position:
    if not is_sharded:
        return position._replace(mark=loosened(position.mark))
    mark = Mark.read(position.mark)
    return position._replace(mark=mark._replace(check=LOOSE + mark.check.removeprefix(LOOSE)))


def _within(name: str) -> str:
    return f" in {name!r}" * bool(name)


def _brought_up_to_date(served: Served, name: str, roster: Roster, position: Position, changes: list[str]) -> Roster:
    """`position` is the furthest that has been read. New shards come after its window."""
    roster = replace(roster, totals=tuple(dict.fromkeys(roster.totals + served.rosters[name].totals)))
    ids = served.pieces(name, roster).ids
    mark = None if position.mark is None else Mark.read(position.mark)
    added, removed = ids[~np.isin(ids, roster.ids)], roster.ids[~np.isin(roster.ids, ids)]
    if recut := count_recut(removed, added):
        raise StateError(
            f"{recut:,} shards{_within(name)} were read whole and are now read in ranges, or the reverse, so their "
            "samples would repeat. The first shard's format and encoding decide that: give a new one a later name."
        )
    resized = count_resized(removed, added)
    for count, what in (
        (len(added) - resized, "added, and spread over the rest of this lap"),
        (len(removed) - resized, "no longer there"),
        (resized, "changed in size, and read anew, so their samples may repeat"),
    ):
        changes += [f"shards{_within(name)} that are {what}: {count:,}"] * (count > 0)
    if len(added):
        roster = roster.joined_by(added, mark.lap if mark else 0, max(0.0, mark.until) if mark else 0.0)
    return replace(roster, recipe=served.sharded[name].recipe)


def _weights(schedule: Any) -> str:
    if not schedule:
        return "none"
    return "; ".join(f"{weights}" + f" from draw {draw:,}" * bool(draw) for draw, weights in schedule)
