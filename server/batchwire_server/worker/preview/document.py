"""A sample or batch as JSON for people: small by default, marked where it is cut or guessed, and valid with NaN."""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

from batchwire.errors import NotFoundError
from batchwire.wire.codec.arrays import Array
from batchwire_server.ipc.jobs import Preview
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.worker.preview.boxes import add_boxes
from batchwire_server.worker.preview.classes import classes
from batchwire_server.worker.preview.leaves import MAX_LEAVES, Json, Leaf, leaves_of
from batchwire_server.worker.preview.padding import find_padding, padded_share
from batchwire_server.worker.preview.pictures import MAX_PICTURES, add_pictures, is_geometry, is_typed_picture
from batchwire_server.worker.preview.placement import place_leaves
from batchwire_server.worker.preview.tokens import add_tokens
from batchwire_server.worker.preview.values import count_nans, describe, describe_group

_MAX_FIELDS = 256  # In one answer: of the batch as a whole, and of each sample.
_MAX_SAMPLE_FIELDS = 2048  # In one answer: of all its samples together. It ends after a whole sample.
_FULL_FIELDS = 8  # With more fields than this, they share as many values as this many may show.


def preview_json(place: Json, value: Any, pipeline: Pipeline, preview: Preview, samples: Sequence[Any] = ()) -> bytes:
    """`place` has the `indices` of a batch, or the `index` of a sample. `samples` are those that were collated."""
    leaves = leaves_of(value)
    indices = place["indices"] if "indices" in place else [place["index"]]
    is_batch = "indices" in place and not pipeline.defaults.unbatched
    if is_batch:
        place_leaves(list(leaves.values()), len(indices), samples, pipeline.collate_fn)
    shown, rows, next_field = _choose(leaves, len(indices), preview)
    limit = max(1, preview.limit * _FULL_FIELDS // max(len(shown), _FULL_FIELDS))
    for leaf in shown:
        leaf.shown = describe(leaf, limit, preview.window, preview.skip_nonfinite) | _samples_of(leaf, len(indices))
    tables = _tables(leaves, is_batch)
    paddings = find_padding(leaves, tables, pipeline.collate_fn)
    for path, padding in paddings.items():
        if leaves[path].shown:
            share = padded_share([padding])
            leaves[path].shown["padding"] = {"share": share, "source": padding.source, "guess": padding.guess}
    document = {
        **place,
        "type": type(value).__name__,
        "truncated": len(shown) < len(leaves) or any(leaf.shown["truncated"] for leaf in shown),
        "padding_share": padded_share(list(paddings.values())) if "indices" in place else None,
        "padding_guess": any(padding.guess for padding in paddings.values()),
        "field_count": len(leaves) if len(leaves) < MAX_LEAVES else None,
        "next_field": next_field,
        "rows": [rows.start, rows.stop],
        "fields": {leaf.path: leaf.shown for leaf in shown},
    }
    if preview.field is None and preview.only_row is None:
        document["nans"] = count_nans(leaves)
        if groups := _groups(leaves):
            document["groups"] = groups
    if preview.rich:
        add_tokens(leaves, tables, paddings, pipeline, preview.window, limit)
        if preview.field is None:
            pictured = rows[:MAX_PICTURES]
            visible = [leaf for leaf in shown if leaf.row is None or leaf.row in pictured]
            plain = [leaf for leaf in visible if not ("tokens" in leaf.shown or "padding" in leaf.shown)]
            plain = [leaf for leaf in plain if not is_geometry(leaf)]
            is_alone = "index" in place or preview.only_row is not None
            add_boxes(visible, leaves, add_pictures(plain, pictured, is_batch, is_alone), pictured, pipeline)
        lengths = {part for padding in paddings.values() for part in padding.parts}
        document |= classes(leaves.values(), indices, pipeline, lengths)
    return json.dumps(document, allow_nan=False).encode()


def _choose(leaves: dict[str, Leaf], count: int, preview: Preview) -> tuple[list[Leaf], range, int | None]:
    """The fields of this answer, the samples whose own fields are among them, and the next `first_field` if any."""
    if preview.field is not None:
        if preview.field not in leaves:
            raise NotFoundError(f"There is no field {preview.field!r:.200}. It begins with {list(leaves)[:8]!r:.400}.")
        return [leaves[preview.field]], range(0), None
    first = preview.first_row if preview.only_row is None else preview.only_row
    if first and first >= count:
        raise NotFoundError(f"There is no row {first}: the rows are 0 to {count - 1}.")
    by_row: dict[int | None, list[Leaf]] = defaultdict(list)
    for leaf in leaves.values():
        by_row[leaf.row].append(leaf)
    page = slice(preview.first_field, preview.first_field + _MAX_FIELDS)
    chosen, room, stop = set(by_row[None][page]), _MAX_SAMPLE_FIELDS, first
    while stop < (count if preview.only_row is None else first + 1) and len(own := by_row[stop][page]) <= room:
        chosen.update(own)
        room, stop = room - len(own), stop + 1
    has_more = any(len(by_row[row]) > page.stop for row in (None, *range(first, stop)))
    return [leaf for leaf in leaves.values() if leaf in chosen], range(first, stop), page.stop if has_more else None


def _samples_of(leaf: Leaf, count: int) -> Json:
    if leaf.row is not None:
        return {"sample": {"row": leaf.row, "group": leaf.group, "guess": leaf.guess}}
    if leaf.axis is None:
        return {}
    order = None if leaf.order == list(range(count)) else leaf.order
    extras = {"order": order, "sides": leaf.sides, "list": leaf.list_path, "left_out": count - len(set(leaf.order))}
    return {"samples": {"axis": leaf.axis, "guess": leaf.guess, **{key: one for key, one in extras.items() if one}}}


def _tables(leaves: dict[str, Leaf], is_batch: bool) -> dict[str, Array]:
    """The fields that could be sequences, or tell of them, with rows first. One sample's sequence is one row."""
    tables: dict[str, Array] = {}
    for path, leaf in leaves.items():
        if (values := leaf.by_sample) is None or is_typed_picture(leaf) or is_geometry(leaf):
            continue
        is_named = path.rpartition(".")[2] == leaf.name
        if is_batch and leaf.row is None:
            is_part = leaf.parent in leaves  # Of a sparse or a jagged tensor.
            tables |= {} if is_part else {path: values}
        elif values.ndim in (1, 2) and (is_named or not is_batch):
            tables[path] = values if values.ndim == 2 else values[None]
    return tables


def _groups(leaves: dict[str, Leaf]) -> Json:
    groups: dict[str, list[Leaf]] = defaultdict(list)
    for leaf in leaves.values():
        if leaf.group is not None:
            groups[leaf.group].append(leaf)
    return {group: describe_group(members) for group, members in islice(groups.items(), _MAX_FIELDS)}
