"""Token ids as text for people."""

import codecs
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchwire_server.pipeline.definition import Pipeline

Join = Callable[[list[str]], str]

# Byte-level vocabularies write the bytes that are not printable as the characters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if 33 <= byte <= 126 or (byte >= 161 and byte != 173)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_UNPRINTABLE)}
_ONE_BYTE = re.compile(r".?|<[0-9A-F]{2}>", re.DOTALL)
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's token for a byte of a character that it lacks.


class Vocabulary(NamedTuple):
    """What a pipeline knows of its tokens."""

    decode: Callable[[list[int]], Sequence[object]]  # One piece for each id.
    join: Join | None  # The tokenizer's own way from pieces to text.


def vocabulary_of(pipeline: Pipeline) -> Vocabulary | None:
    """By the pipeline's own `decode`, or else by a transformers collator's tokenizer."""
    tokenizer = getattr(pipeline.collate_fn, "tokenizer", None)
    decode = pipeline.decode or getattr(tokenizer, "convert_ids_to_tokens", None)
    if decode is None:
        return None
    owner = getattr(decode, "__self__", tokenizer if pipeline.decode is None else None)
    return Vocabulary(decode, getattr(owner, "convert_tokens_to_string", None))


def guess_join(rows: list[list[str]]) -> Join:
    """How the vocabulary marks words, judged from all the rows."""
    pieces = {piece for row in rows for piece in row}
    if any(piece.startswith("\u0120") for piece in pieces) or _spell_utf8(rows):
        return lambda row: b"".join(map(_byte_level, row)).decode(errors="replace")
    if any(piece.startswith("\u2581") for piece in pieces):
        return lambda row: b"".join(map(_sentence_piece, row)).decode(errors="replace").strip()
    if all(map(_ONE_BYTE.fullmatch, pieces)) or any(piece.startswith(" ") for piece in pieces):
        return "".join
    return lambda row: " ".join(row).replace(" ##", "")


def readable(row: list[str], text: str) -> list[str]:
    """Pieces that stand for bytes, as the characters that begin in each. Any others are returned as they are."""
    for as_bytes in (_byte_level, *[_sentence_piece] * any(map(_FALLBACK.fullmatch, row))):
        parts = list(map(as_bytes, row))
        if b"".join(parts).decode(errors="replace").strip() == text.strip():
            return _characters(parts)
    return row


def _characters(parts: list[bytes]) -> list[str]:
    owners = [place for place, part in enumerate(parts) for _ in part]
    shown, at = [""] * len(parts), 0
    for character in b"".join(parts).decode(errors="surrogateescape"):
        is_stray = "\udc80" <= character <= "\udcff"
        shown[owners[at]] += f"<{ord(character) - 0xDC00:02X}>" if is_stray else character
        at += 1 if is_stray else len(character.encode())
    return shown


def _byte_level(piece: str) -> bytes:
    """An added token is written as it is."""
    return bytes(map(_BYTES.__getitem__, piece)) if _BYTES.keys() >= set(piece) else piece.encode(errors="replace")


def _sentence_piece(piece: str) -> bytes:
    byte = _FALLBACK.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode(errors="replace")


def _spell_utf8(rows: list[list[str]]) -> bool:
    """Text with no spaces, such as Japanese, has no word marks. But accented letters are not UTF-8 by chance."""
    texts = []
    for row in rows:
        if not _BYTES.keys() >= set("".join(row)):
            return False
        spelt = b"".join(map(_byte_level, row)).lstrip(bytes(range(0x80, 0xC0)))  # A row may be cut at either end.
        texts.append(codecs.getincrementaldecoder("utf-8")("replace").decode(spelt))
    text = "".join(texts)
    broken = text.count("\ufffd")
    return sum(not character.isascii() for character in text) - broken > 2 * broken
