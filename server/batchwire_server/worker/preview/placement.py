"""Which sample each part of a batch belongs to: by the collate function, then by the samples, then by shapes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import default_collate

from batchwire.wire.codec.fields import outline
from batchwire_server.collate.pairs import SIDES, PairCollate
from batchwire_server.worker.preview.leaves import Leaf
from batchwire_server.worker.preview.matching import Samples

_MAX_MATCHED = 512  # Fields that are compared with the samples. Any others go by their shapes.


def place_leaves(leaves: list[Leaf], count: int, samples: Sequence[Any], collate: Callable[[Any], Any]) -> None:
    """Sets where each leaf's samples are. `samples` is empty where they are not at hand."""
    sides = getattr(collate, "side", None), getattr(getattr(collate, "tokenizer", None), "padding_side", None)
    known, order = Samples(samples if len(samples) == count else (), "left" in sides), list(range(count))
    if collate is default_collate and known.first:
        for leaf in leaves:
            if _shape(leaf)[:1] == (count,):
                leaf.axis, leaf.order = 0, order
                leaf.origin, leaf.list_path = known.first.get(leaf.path), known.list_of(leaf)
        return
    if isinstance(collate, PairCollate):
        for leaf in leaves:
            leaf.axis, leaf.order, leaf.sides = 0, order * len(SIDES), tuple(side.rstrip("_") for side in SIDES)
        return
    for prefix, parts in _lists(leaves, count):
        if owners := known.owners(parts):
            _give(prefix, parts, order := owners, guess=False)
    # The larger fields first, since they tell one sample from another best.
    for leaf in sorted(_unplaced(leaves)[:_MAX_MATCHED], key=lambda leaf: -len(_shape(leaf))):
        if match := known.match(leaf, order):
            leaf.axis, leaf.order, leaf.origin, leaf.real = match
            leaf.list_path, order = known.list_of(leaf) if len(_shape(leaf)) == 1 else None, match.order
    for prefix, parts in _lists(leaves, count):
        if _look_like_samples(prefix, parts):
            _give(prefix, parts, order, guess=True)
    _by_shapes(leaves, order, is_ours=getattr(collate, "__module__", "").startswith("batchwire_server."))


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


def _by_shapes(leaves: list[Leaf], order: list[int], is_ours: bool) -> None:
    """A field goes with a matched one of its shape. The built-in collate functions keep samples first, and in order."""
    matched = {(leaf.parent, _shape(leaf)[:2]): leaf for leaf in leaves if leaf.axis is not None}
    is_time_first = any(leaf.axis == 1 for leaf in matched.values())
    for leaf in _unplaced(leaves):
        shape = _shape(leaf)
        axes = [axis for axis, extent in enumerate(shape[:2]) if extent == len(order)]
        if len(shape) > 1 and (twin := matched.get((leaf.parent, shape[:2]))):
            leaf.axis, leaf.order = twin.axis, twin.order
        elif axes and (axes[0] == 0 or is_time_first or len(shape) == 2) and not leaf.name.startswith("cu_seq"):
            leaf.axis, leaf.order = axes[-1 if is_time_first else 0], order
            leaf.guess = not is_ours
