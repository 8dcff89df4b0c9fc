"""Fields of token ids: their pieces, their text, their tags, and which of them are learnt."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from batchwire.wire.codec.arrays import Array
from batchwire_server.collate.conventions import IGNORED_LABEL, PREVIEWED_TOKENS, companion
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.transforms.documents import LOSS_MASKS
from batchwire_server.worker.preview.leaves import Json, Leaf, is_binary
from batchwire_server.worker.preview.padding import Padding
from batchwire_server.worker.preview.text import Join, Vocabulary, guess_join, readable, vocabulary_of
from batchwire_server.worker.preview.values import Window, part_of

_MAX_RUNS = 64  # Of one row's text. Each costs a pass over the row.


def add_tokens(
    leaves: Mapping[str, Leaf],
    tables: Mapping[str, Array],
    paddings: Mapping[str, Padding],
    pipeline: Pipeline,
    window: Window,
    limit: int,
) -> None:
    """Gives `tokens` to the shown fields that hold them. Its rows are the samples', also where time comes first."""
    vocabulary = vocabulary_of(pipeline)
    integers = {path: one for path, one in tables.items() if one.dtype.kind in "iu" and one.ndim == 2 and one.size}
    named = [path for path in integers if path.endswith(PREVIEWED_TOKENS)]
    chosen = list(dict.fromkeys([*named, *(path for path in integers if path in paddings)]))
    earlier: list[Array] = []
    for path in chosen or list(integers)[: vocabulary is not None]:
        leaf, ids = leaves[path], integers[path]
        real = paddings[path].real if path in paddings else np.ones(ids.shape, bool)
        # A second field of the same lengths holds tags, unless it is named as tokens.
        is_named = path.endswith(PREVIEWED_TOKENS)
        is_text = is_named or not any(np.array_equal(real, other) for other in earlier)
        earlier += [real] * (leaf.row is None)
        if not leaf.shown or leaf.array is None:
            continue
        part = part_of(leaf.array.shape, window, limit)
        part = (slice(1), *part) if len(part) == 1 else part[::-1] if leaf.axis == 1 else part
        tokens = leaf.shown["tokens"] = {"real": _flags(real[part]), "lengths": real[part[0]].sum(1).tolist()}
        is_decoded = vocabulary is not None and is_text
        if not chosen or (is_decoded and not is_named and len(chosen) > 1):
            tokens["guess"] = True
        if leaf.axis == 1:
            tokens["ids"] = ids[part].tolist()
        tokens.update(_companions(path, tables, real, part, pipeline.label_names))
        if vocabulary is not None and is_text:
            tokens.update(_decoded(vocabulary, ids[part], real[part], tokens))


def _flags(flags: Array) -> list[list[int]]:
    rows: list[list[int]] = flags.astype(np.uint8).tolist()
    return rows


def _companions(
    path: str, tables: Mapping[str, Array], real: Array, part: tuple[slice, ...], names: list[str] | None
) -> Json:
    def beside(name: str) -> Array | None:
        values = tables.get(companion(path, name))
        return values if values is not None and values.shape == real.shape else None

    found: Json = {}
    labels, positions = beside("labels"), beside("position_ids")
    if labels is not None and labels.dtype.kind in "iu":
        learnt = labels != IGNORED_LABEL
        if names:
            named = dict(enumerate(names))
            found["tags"] = [[named.get(tag) for tag in row] for row in labels[part].tolist()]
        elif (labels == tables[path])[learnt].all():  # Other labels need not line up with the tokens.
            found.update(learnt=_flags(learnt[part]), learnt_source=companion(path, "labels"))
    for name in LOSS_MASKS:
        if "learnt" not in found and (mask := beside(name)) is not None and is_binary(mask):
            found.update(learnt=_flags(mask[part] != 0), learnt_source=companion(path, name))
    if positions is not None and (starts := (positions == 0) & real).sum(1).max() > 1:
        found["starts"] = _flags(starts[part])
    return found


def _decoded(vocabulary: Vocabulary, ids: Array, real: Array, marks: Json) -> Json:
    """Padding is not decoded, since its value need not be a token."""
    try:
        rows = [list(map(str, vocabulary.decode(row[keep].tolist()))) for row, keep in zip(ids, real, strict=True)]
        if [len(row) for row in rows] != real.sum(1).tolist():
            return {"error": "decode must return one string per token."}
        join = vocabulary.join or guess_join(rows)
        texts = [str(join(row)) if row else "" for row in rows]
        found = {"pieces": _spread(rows, real), "text": texts, "text_guess": vocabulary.join is None}
        if "learnt" in marks or "starts" in marks:
            learnt = np.reshape(marks.get("learnt", np.ones(real.shape)), real.shape).astype(bool)
            starts = np.reshape(marks.get("starts", np.zeros(real.shape)), real.shape).astype(bool)
            found["runs"] = [
                _runs(row, texts[at], join, learnt[at][real[at]], starts[at][real[at]]) for at, row in enumerate(rows)
            ]
    except Exception as error:  # The batch is still worth showing.
        return {"error": f"decode raised {type(error).__name__}: {error}"[:300]}
    if (spelt := list(map(readable, rows, texts))) != rows:
        found["spelt"] = _spread(spelt, real)
    return found


def _spread(rows: list[list[str]], real: Array) -> list[list[str | None]]:
    pieces = np.full(real.shape, None, object)
    pieces[real] = np.fromiter((piece for row in rows for piece in row), object)
    spread: list[list[str | None]] = pieces.tolist()
    return spread


def _runs(row: list[str], text: str, join: Join, learnt: Array, starts: Array) -> list[Json] | None:
    """The text, cut where a document starts, and where it enters or leaves the loss."""
    cuts = [0, *(np.flatnonzero((learnt[1:] != learnt[:-1]) | starts[1:]) + 1).tolist()]
    if not row or len(cuts) > _MAX_RUNS:
        return None
    ends = np.maximum.accumulate([0, *(len(join(row[:cut])) for cut in cuts[1:]), len(text)]).tolist()
    return [
        {"text": text[start:stop], "learnt": bool(learnt[cut]), "starts": bool(starts[cut])}
        for cut, (start, stop) in zip(cuts, pairwise(ends), strict=True)
    ]
