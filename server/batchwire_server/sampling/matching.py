"""The matching of today's sources to those of a state, which may know them only by size and position."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

Matching = tuple[int | None, ...]  # For each source of the state: the part that it is today, if any.


class Part(NamedTuple):
    """A source, as far as it is known."""

    name: str | None
    size: int


def complete_matchings(old: Sequence[Part], new: Sequence[Part]) -> Iterator[tuple[int, ...]]:
    """Each way in which every earlier source is still there, with no fewer samples. The likeliest come first."""
    named = _by_name(old, new)

    def can_be(source: int, part: int) -> bool:
        return new[part].size >= old[source].size and (
            named[source] == part if part in named else named[source] is None
        )

    def can_finish(chosen: tuple[int, ...]) -> bool:
        wanted = sorted((old[at].size for at in range(len(chosen), len(old)) if named[at] is None), reverse=True)
        free = sorted((one.size for at, one in enumerate(new) if at not in chosen and at not in named), reverse=True)
        return len(wanted) <= len(free) and all(size <= room for size, room in zip(wanted, free, strict=False))

    pending: list[tuple[int, ...]] = (
        [()] if all(part is None or can_be(at, part) for at, part in enumerate(named)) else []
    )
    while pending:
        if (source := len(chosen := pending.pop())) == len(old):
            yield chosen
            continue
        parts = [part for part in range(len(new)) if part not in chosen and can_be(source, part)]
        parts.sort(key=lambda part: (new[part].size != old[source].size, abs(part - source)), reverse=True)
        pending += [(*chosen, part) for part in parts if can_finish((*chosen, part))]


def match(old: Sequence[Part], new: Sequence[Part], confirmed: Sequence[tuple[int, ...]] = ()) -> Matching | None:
    """`None` where it is ambiguous. `confirmed` are the matchings under which the data has the state's fingerprint."""
    if len(confirmed) == 1:
        return confirmed[0]
    if are_named(old, new):
        return _by_name(old, new)
    found = (0,) if len(old) == len(new) == 1 else _by_size(old, new)
    return found if not confirmed or found in confirmed else None


def are_named(old: Sequence[Part], new: Sequence[Part]) -> bool:
    return all(part.name is not None for part in (*old, *new))


def _by_name(old: Sequence[Part], new: Sequence[Part]) -> Matching:
    parts = {part.name: number for number, part in enumerate(new) if part.name is not None}
    return tuple(parts.get(source.name) if source.name is not None else None for source in old)


def _by_size(old: Sequence[Part], new: Sequence[Part]) -> Matching | None:
    before, now = [part.size for part in old], [part.size for part in new]
    found: dict[int, int] = {}
    for size in set(before) & set(now):
        sources, parts = ([at for at, one in enumerate(sizes) if one == size] for sizes in (before, now))
        found |= zip(sources, parts, strict=True) if len(sources) == len(parts) else dict.fromkeys(sources, -1)
    in_place = len(before) == len(now) and all(size <= later for size, later in zip(before, now, strict=True))
    if in_place:
        # A source that is found elsewhere may have moved, or another may have grown to its size.
        return tuple(range(len(old))) if all(part in (source, -1) for source, part in found.items()) else None
    if -1 in found.values():
        return None
    gone = [source for source in range(len(old)) if source not in found]
    added = [part for part in range(len(new)) if part not in found.values()]
    if len(gone) == len(added) == 1:
        found[gone[0]] = added[0]
    elif gone and added:
        return None
    return tuple(map(found.get, range(len(old))))
