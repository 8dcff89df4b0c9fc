"""Large request bodies, which are so for a sampler's weights or indices.

`json.loads` and `b64decode` hold the GIL from start to end. So those numbers are cut out of the text and decoded in
pieces, once for all the ranks that send them, and the framework parses only the rest, with a name in their place.
"""

import asyncio
import binascii
import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from pydantic import TypeAdapter, ValidationError
from starlette.exceptions import HTTPException
from xxhash import xxh3_128

from batchwire.wire.settings import SamplerSpec
from batchwire_server.config.server import MB
from batchwire_server.sampling.pieces import check_wanted, pieces
from batchwire_server.sampling.samplers import Decoded
from batchwire_server.sessions.once import once
from batchwire_server.sessions.planning.threads import in_thread

_PIECE_BYTES = 2**18  # A few milliseconds of parsing. A smaller body is left as it is.
_LEAST_CUT_BYTES = 2**16  # More than all `params` may take.
_REST_MB, _REST_VALUES = 32, 200_000  # Room for a cursor that lists three million shards.
_TYPES = {"weights": "<f8", "indices": "<i8", "index_list": "<i8"}
_OPENING = re.compile(rb'"(weights|indices|index_list)"\s{0,100}:\s{0,100}(["\[])')
_OPENING_BYTES = 256
_LISTS: dict[str, TypeAdapter[Any]] = {"<f8": TypeAdapter(list[float]), "<i8": TypeAdapter(list[int])}
_SEED = secrets.randbits(64)  # So that no text of a request is a name by chance.

_decoded = WeakValueDictionary[str, Decoded]()
_decoding: dict[str, asyncio.Task[Any]] = {}


class _Cut(NamedTuple):
    """A sampler's value in a body, with its quotes or brackets."""

    key: str
    start: int
    stop: int
    name: str


async def slimmed(body: bytearray) -> tuple[bytes, list[Decoded]]:
    """The body to parse, and what was cut from it, which must be held until `restored` has put it back."""
    if len(body) <= _PIECE_BYTES:
        return bytes(body), []
    rest, cuts = await in_thread(0, _split, body)

    async def decode(cut: _Cut) -> Decoded:
        _decoded[cut.name] = numbers = await in_thread(0, _decode, body, cut)
        _decoding.pop(cut.name, None)
        return numbers

    return rest, [_decoded.get(cut.name) or await once(_decoding, cut.name, partial(decode, cut)) for cut in cuts]


def restored(spec: SamplerSpec) -> SamplerSpec:
    names = {key: name for key in _TYPES if isinstance(name := getattr(spec, key), str)}
    numbers: dict[str, Any] = {key: _decoded.get(name, name) for key, name in names.items()}
    return replace(spec, **numbers)


def _split(body: bytearray) -> tuple[bytes, list[_Cut]]:
    rest, cuts, at = bytearray(), list[_Cut](), 0
    while at < len(body):
        check_wanted()
        found = _OPENING.search(body, at, at + _PIECE_BYTES + _OPENING_BYTES)
        start = found.start(2) if found else at + _PIECE_BYTES
        stop = body.find(b'"' if found[2] == b'"' else b"]", start + 1) + 1 if found else 0
        if found and stop - start > _LEAST_CUT_BYTES:
            cuts.append(cut := _Cut(key := found[1].decode(), start, stop, _name(key, memoryview(body)[start:stop])))
            rest += body[at:start] + f'"{cut.name}"'.encode()
            at = stop
        else:
            stop = stop or (len(body) if found else start)
            rest += memoryview(body)[at : min(stop, at + _REST_MB * MB + 1)]
            at = stop
        if len(rest) > _REST_MB * MB or len(cuts) > len(_TYPES):
            raise _too_large()
    if rest.count(b",") > _REST_VALUES:
        raise _too_large()
    return bytes(rest), cuts if cuts and _are_the_samplers(rest, cuts) else []


def _name(key: str, text: memoryview) -> str:
    hasher = xxh3_128(seed=_SEED)
    for piece in pieces(len(text), 16 * _PIECE_BYTES):
        hasher.update(text[piece])
    return f"{key}-{hasher.hexdigest()}"


def _are_the_samplers(rest: bytearray, cuts: list[_Cut]) -> bool:
    """False where the rest is no JSON, which the framework then reports. A name must never pass for other text."""
    try:
        values = json.loads(rest)
    except (ValueError, RecursionError):
        return False
    sampler = values.get("sampler") if isinstance(values, dict) else None
    keys = [cut.key for cut in cuts if isinstance(sampler, dict) and sampler.get(cut.key) == cut.name]
    if len(set(keys)) < len(cuts):
        raise _too_large()
    return True


def _too_large() -> HTTPException:
    return HTTPException(
        413,
        f"Only a sampler's weights or indices may make a request large. All else is limited to {_REST_MB} MB and "
        f"{_REST_VALUES:,} values, and params to far less.",
    )


def _decode(body: bytearray, cut: _Cut) -> Decoded:
    dtype, data = _TYPES[cut.key], bytearray()
    start, stop = cut.start + 1, cut.stop - 1
    try:
        for part in _base64(body, start, stop) if body[cut.start] == ord('"') else _list(body, start, stop, dtype):
            check_wanted()
            data += part
        numbers = Decoded(cut.name)
        numbers.values = np.frombuffer(memoryview(data).toreadonly(), dtype)
    except (ValueError, OverflowError, RecursionError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else getattr(error, "msg", error)
        raise HTTPException(422, f"The sampler's {cut.key} are not {np.dtype(dtype).name} values: {reason}.") from None
    return numbers


def _base64(body: bytearray, start: int, stop: int) -> Iterator[bytes]:
    text = b""
    while start < stop:
        end = min(start + _PIECE_BYTES, stop)
        if end < stop and (escape := body.find(b"\\", end - 5, end)) >= 0:
            end = escape  # Some writers of JSON escape / or +.
        piece, start = body[start:end], end
        text += json.loads(b'"' + piece + b'"').encode() if b"\\" in piece else piece
        whole = len(text) if end == stop else max(0, len(text) - 4) // 4 * 4
        if end < stop and b"=" in text[:whole]:
            raise ValueError("Excess data after padding")
        yield binascii.a2b_base64(text[:whole], strict_mode=True)
        text = text[whole:]


def _list(body: bytearray, start: int, stop: int, dtype: str) -> Iterator[bytes]:
    while start <= stop:
        end = stop if stop - start <= _PIECE_BYTES else body.rfind(b",", start, start + _PIECE_BYTES)
        if end < 0 or not (values := json.loads(b"[" + body[start:end] + b"]")):
            raise ValueError("Expecting value")
        yield np.array(_LISTS[dtype].validate_python(values), dtype).tobytes()
        start = end + 1
