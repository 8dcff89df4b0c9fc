"""The pipeline of flat token files, from their headers and a few pieces of each."""

import json
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from batchwire.errors import SettingsError
from batchwire_server.collate.tokenize import Encoder, HuggingFaceEncoder
from batchwire_server.collate.tokenizer_files import load_encoder
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.sampling.keys import digest
from batchwire_server.sources.storage.fetched import Fetched
from batchwire_server.sources.storage.listing import list_files, splits_in
from batchwire_server.sources.storage.urls import shown
from batchwire_server.sources.tables.table import listed
from batchwire_server.sources.tokens.dataset import TokenFile, TokenRows, check_range, stamp_of
from batchwire_server.sources.tokens.headers import layout_of
from batchwire_server.sources.tokens.options import TokenOptions
from batchwire_server.sources.tokens.plausibility import check_ids
from batchwire_server.transforms.packed_rows import collate_packed

logger = logging.getLogger(__name__)

# The fingerprint holds these pieces of each file, so neither number may change.
_PIECES, _PIECE_BYTES = 4, 2**14
_PADDING = 256  # Equal ids in a row, which no text ends with.
_ANY_IDS = 2**31


def claims(config: TokenOptions) -> bool:
    """Only when asked, since any bytes at all can be read as ids."""
    return config.format == "tokens" or (config.format is None and config.dtype is not None)


def load(options: TokenOptions, cache_dir: Path) -> Pipeline:
    """Maps the files in `options.source`. Those behind a URL are fetched into `cache_dir` first."""
    if options.pack is None:
        raise SettingsError("Flat token files have no rows of their own. Give the length of a row, as in --pack 1024.")
    source = shown(options.source)
    stored = list_files(options.source, lambda _, names: [name for name in names if name.endswith((".bin", ".npy"))])
    if len(splits_in(names := [file.name for file in stored])) > 1:
        logger.warning("%s serves several splits as one: %s. Give each a glob of its own.", source, listed(names, 5))
    encoder = load_encoder(options.tokenizer, None, options.end_token)
    end, id_count = _end_of(encoder), encoder.id_count if isinstance(encoder, HuggingFaceEncoder) else _ANY_IDS
    copies = None if stored[0].is_local else Fetched(options.source, stored, cache_dir)
    with copies.naming_urls() if copies else nullcontext():
        paths = [copies.folder / file.name if copies else Path(file.url).absolute() for file in stored]
        files, digests = zip(*(_examine(path, options, id_count) for path in paths), strict=True)
    dataset = TokenRows(files, options.pack, end, id_count, copies)
    if not len(dataset):
        most = max(file.layout.ids for file in files)
        advice = "Lower --pack." if most > 1 else "Write it again."
        raise SettingsError(f"{source} has no file with a row of {options.pack:,} tokens: at most {most:,}. {advice}")
    _report(source, dict(zip(names, files, strict=True)), dataset, end)
    return Pipeline(
        dataset,
        collate_fn=collate_packed,
        lengths=np.broadcast_to(options.pack, len(dataset)),
        on_error=options.on_error,
        fingerprint=digest(b"tokens", json.dumps([options.fingerprint or digests, options.pack, end]).encode()),
        decode=encoder.decode if options.tokenizer else None,
    )


def _end_of(encoder: Encoder) -> int | None:
    """The token that ends a packed document: the separator, or one that the tokenizer puts after every text."""
    if encoder.separator is not None:
        return encoder.separator
    empty, word = (encoder.encode([text], "text").ids[-1:].tolist() for text in ("", "a"))
    return int(empty[0]) if empty == word else None


def _examine(path: Path, options: TokenOptions, id_count: int) -> tuple[TokenFile, str]:
    """The file, and a digest that holds neither its name nor its header."""
    try:
        stamp = stamp_of(str(path))
        layout = layout_of(path, stamp[1], options.dtype)
        size, pieces = stamp[1] - layout.offset, []
        with path.open("rb") as file:
            for start in _piece_starts(size):
                file.seek(layout.offset + start)
                pieces.append(file.read(_PIECE_BYTES))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    if layout.row_length is not None and layout.row_length != options.pack:
        raise SettingsError(
            f"{path} has rows of {layout.row_length:,} tokens. Serve those with --pack {layout.row_length}, or save "
            "array.ravel() to have them cut anew."
        )
    check_ids(path, layout, sample := b"".join(pieces))
    check_range(str(path), ids := np.frombuffer(sample, layout.dtype), id_count)
    if len(ids) > _PADDING and (ids[-_PADDING:] == ids[-1]).all() and ids.min() != ids.max():
        logger.warning(
            "%s ends in a long run of the id %d, which looks like padding, and is served. Lit-GPT fills its last file "
            "so. Leave the file out, or write it without the run.",
            *(path, ids[-1]),
        )
    return TokenFile(str(path), layout, stamp), digest(f"{layout.dtype.str} {layout.ids}".encode(), sample)


def _piece_starts(size: int) -> Sequence[int]:
    if size <= _PIECES * _PIECE_BYTES:
        return range(0, size, _PIECE_BYTES)
    return [(size - _PIECE_BYTES) * at // (_PIECES - 1) // 8 * 8 for at in range(_PIECES)]


def _report(source: str, files: dict[str, TokenFile], dataset: TokenRows, end: int | None) -> None:
    length = dataset.row_length
    documents = f"A document ends at the token {end}."
    if end is None:
        documents = "Each row is one document. A --tokenizer with an end-of-text token keeps those within it apart."
    logger.info("%s: mapped %d rows of %d tokens. %s", source, len(dataset), length, documents)
    if tails := {name: tail for name, file in files.items() if (tail := file.layout.ids % length)}:
        some = ", ".join(f"the last {tail:,} of {name}" for name, tail in list(tails.items())[:3])
        more = f", and those of {len(tails) - 3:,} more files" * (len(tails) > 3)
        logger.warning("%s: %d tokens fill no row, and are left out: %s%s.", source, sum(tails.values()), some, more)
