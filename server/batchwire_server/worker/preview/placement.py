"""Which sample each part of a batch belongs to: by the collate function, then by the samples, then by shapes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import default_collate

from batchwire.wire.codec.fields import outline
from batchwire_server.collate.pairs import SIDES, PairCollate
from batchwire_server.worker.preview.leaves import Leaf
from batchwire_server.worker.preview.matching import Match, Samples

_MAX_MATCHED = 512  # Fields that are compared with the samples. Any others go by their shapes.


def place_leaves(leaves: list[Leaf], count: int, samples: Sequence[Any], collate: Callable[[Any], Any]) -> None:
    """Sets where each leaf's samples are. `samples` is empty where they are not at hand."""
    sides = getattr(collate, "side", None), getattr(getattr(collate, "tokenizer", None), "padding_side", None)
    known, order = Samples(samples if len(samples) == count else (), "left" in sides), list(range(count))
    if collate is default_collate and known.first:
        for leaf in leaves:
            if _shape(leaf)[:1] == (count,):
                leaf.axis, leaf.order = 0, order
                leaf.origins, leaf.list_path = [known.first.get(leaf.path)], known.list_of(leaf)
        return
    if isinstance(collate, PairCollate):
        for leaf in leaves:
            leaf.axis, leaf.order, leaf.sides = 0, order * len(SIDES), tuple(side.rstrip("_") for side in SIDES)
        return
    found = None
    for prefix, parts in _lists(leaves, count):
        if owners := known.owners(parts):
            _give(prefix, parts, owners, guess=False)
            found = found or owners
    # The larger fields first, since they tell one sample from another best.
    compared = sorted(_unplaced(leaves)[:_MAX_MATCHED], key=lambda leaf: -len(_shape(leaf)))
    matches, order = _matches(compared, known, found, count)
    for leaf, match in matches.items():
        leaf.axis, leaf.order, leaf.origins, leaf.real, _ = match
        leaf.list_path = known.list_of(leaf) if len(_shape(leaf)) == 1 else None
    for prefix, parts in _lists(leaves, len(order)):
        if _look_like_samples(prefix, parts):
            _give(prefix, parts, order, guess=True)
    joined = {leaf for leaf in _unplaced(compared) if known.is_joined(leaf)}
    _by_shapes([leaf for leaf in _unplaced(leaves) if leaf not in joined], matches, order, collate)


def _matches(
    leaves: list[Leaf], known: Samples, found: list[int] | None, count: int
) -> tuple[dict[Leaf, Match], list[int]]:
    """The fields that hold the samples' values, and the batch's order: `found`, or the first that a field tells."""
    tried = found or list(range(count))
    matches = {}
    for leaf in leaves:
        matches[leaf] = match = known.match(leaf, found or tried)
        found = found or (match.order if match and match.is_telling and len(_shape(leaf)) > 1 else None)
    if found is None:
        some = (known.match_some(leaf) for leaf in leaves if matches[leaf] is None)
        found = next((match.order for match in some if match), None)
    # A sort shows even in rows that are partly alike.
    order = found or next((match.order for match in matches.values() if match and match.order != tried), tried)
    if order != tried:
        stale = [leaf for leaf, match in matches.items() if match is None or not match.is_telling]
        matches |= {leaf: known.match(leaf, order) or matches[leaf] for leaf in stale}
    return {leaf: match for leaf, match in matches.items() if match}, order


def _shape(leaf: Leaf) -> tuple[int, ...]:
    if leaf.array is not None and not hasattr(leaf.value, "getbands"):
        return leaf.array.shape
    return (len(leaf.value),) if isinstance(leaf.value, list | tuple) else ()


def _unplaced(leaves: list[Leaf]) -> list[Leaf]:
    return [leaf for leaf in leaves if leaf.row is None and leaf.axis is None]


def _lists(leaves: list[Leaf], count: int) -> Iterator[tuple[tuple[str, ...], list[list[Leaf]]]]:
    """The containers with as many items as there are samples, and nothing placed in them yet, the outermost first."""
    found: dict[tuple[str, ...], dict[str, list[Leaf]]] = defaultdict(lambda: defaultdict(list))
    for leaf in leaves:
        keys = leaf.path.split(".")
        for depth, key in enumerate(keys):
            if key.isdigit():
                found[tuple(keys[:depth])][key].append(leaf)
    positions = list(map(str, range(count)))
    for prefix in sorted(found, key=len):
        parts = list(found[prefix].values())
        if list(found[prefix]) == positions and all(_unplaced(part) == part for part in parts):
            yield prefix, parts


def _give(prefix: tuple[str, ...], parts: list[list[Leaf]], order: list[int], guess: bool) -> None:
    for part, row in zip(parts, order, strict=True):
        for leaf in part:
            leaf.row, leaf.guess = row, guess
            leaf.group = ".".join([*prefix, "*", *leaf.path.split(".")[len(prefix) + 1 :]])


def _look_like_samples(prefix: tuple[str, ...], parts: list[list[Leaf]]) -> bool:
    """Whether the items are alike, and are not rather the fields of a tuple, each of which holds all the samples."""
    kinds = {(outline(part[0].value)["dtype"], len(_shape(part[0]))) for part in parts if _shape(part[0]) != (0,)}
    are_stacked = all(len(parts) in _shape(leaf)[:2] for part in parts for leaf in part)
    are_pictures = bool(prefix) and all(len(_shape(part[0])) == 3 for part in parts)
    return len(kinds) == 1 and (are_pictures or not are_stacked)


def _by_shapes(leaves: list[Leaf], matches: dict[Leaf, Match], order: list[int], collate: Any) -> None:
    """A field goes with a matched one of its shape. The built-in collate functions keep samples first, and in order."""
    package = str(getattr(collate, "__module__", "")).partition(".")[0]
    is_ours = package == "batchwire_server"
    by_strength = sorted(matches.items(), key=lambda pair: pair[1].is_telling)
    twins = {(leaf.parent, _shape(leaf)[:2]): match for leaf, match in by_strength}
    is_time_first = any(match.axis == 1 for match in matches.values())
    for leaf in leaves:
        shape = _shape(leaf)
        axes = [axis for axis, extent in enumerate(shape[:2]) if extent == len(order)]
        if len(shape) > 1 and (twin := twins.get((leaf.parent, shape[:2]))):
            leaf.axis, leaf.order = twin.axis, twin.order
            leaf.guess = not (twin.is_telling or is_ours or package == "transformers")  # Which reorders nothing.
        elif axes and (axes[0] == 0 or is_time_first or len(shape) == 2) and not leaf.name.startswith("cu_seq"):
            leaf.axis, leaf.order = axes[-1 if is_time_first else 0], order
            leaf.guess = not is_ours
