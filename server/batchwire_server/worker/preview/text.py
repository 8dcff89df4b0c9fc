"""Token ids as text for people."""

import re
from collections.abc import Callable, Sequence

from batchwire_server.pipeline.definition import Pipeline

Decode = Callable[[list[int]], Sequence[object]]

# Byte-level vocabularies write the bytes that are not printable as the characters from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if not (33 <= byte <= 126 or (byte >= 161 and byte != 173))]
_TO_BYTES = {256 + place: byte for place, byte in enumerate(_UNPRINTABLE)}
_ONE_BYTE = re.compile(r".?|<[0-9A-F]{2}>", re.DOTALL)


def decoder(pipeline: Pipeline) -> Decode | None:
    """The pipeline's own, or else that of a transformers collator's tokenizer."""
    tokenizer = getattr(pipeline.collate_fn, "tokenizer", None)
    return pipeline.decode or getattr(tokenizer, "convert_ids_to_tokens", None)


def pad_value(pipeline: Pipeline) -> int:
    collate = pipeline.collate_fn
    given = getattr(collate, "pad_value", None), getattr(getattr(collate, "tokenizer", None), "pad_token_id", None)
    return next((value for value in given if type(value) is int), 0)


def join_pieces(rows: list[list[str]]) -> list[str]:
    """Each row's tokens as running text. How the vocabulary marks words is judged from all the rows."""
    pieces = {piece for row in rows for piece in row}
    if all(_ONE_BYTE.fullmatch(piece) for piece in pieces):
        return ["".join(row) for row in rows]
    if any(piece.startswith("\u0120") for piece in pieces):
        as_bytes = ("".join(row).translate(_TO_BYTES).encode("latin-1", "replace") for row in rows)
        return [row.decode(errors="replace") for row in as_bytes]
    if any(piece.startswith("\u2581") for piece in pieces):
        return ["".join(row).replace("\u2581", " ").strip() for row in rows]
    return [" ".join(row).replace(" ##", "") for row in rows]
