"""Tokenizers, which take many rows at a time: UTF-8 bytes, or one of Hugging Face's."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SettingsError

# A row is a string, two strings, or a list of words.
RowKind = Literal["text", "pair", "words"]

# No UTF-8 text holds this byte, so it can part the two texts of a pair without growing the vocabulary.
PAIR_BYTE = 0xFF
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|padding|>")
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


@dataclass(frozen=True)
class Encoded:
    """Rows laid end to end. `type_ids` and `word_starts` have one entry per token, like `ids`."""

    ids: NDArray[Any]
    lengths: NDArray[np.int64]
    cut: int  # Rows that were longer than `max_length`.
    type_ids: NDArray[np.uint8] | None = None
    word_starts: NDArray[np.int64] | None = None  # The place in its row of the word that a token begins, else -1.


class Frame(NamedTuple):
    """The special tokens that are put around a text. One that was saved with them would get each twice."""

    opening: str = ""
    closing: str = ""

    def without_opening(self, text: str) -> str:
        bare = text.lstrip()
        return bare.removeprefix(self.opening) if self.opening and bare.startswith(self.opening) else text

    def without_closing(self, text: str) -> str:
        bare = text.rstrip()
        return bare.removesuffix(self.closing) if self.closing and bare.endswith(self.closing) else text


class Encoder(Protocol):
    """The interface of a tokenizer."""

    identity: str
    pad_id: int
    opening: str  # The special token that it puts before each text, if any.

    @property
    def frame(self) -> Frame:
        """That of a text which is learnt to its end."""

    @property
    def separator(self) -> int | None:
        """What to put after a document, beyond what each already ends with."""

    def encode(self, rows: Sequence[Any], kind: RowKind) -> Encoded: ...

    def decode(self, ids: list[int]) -> list[str]: ...


class ByteEncoder:
    """The tokenizer whose ids are UTF-8 bytes."""

    identity = "utf-8"
    pad_id = 0
    opening = ""
    frame = Frame()
    separator: int | None = None

    def __init__(self, max_length: int | None) -> None:
        self._max_length = max_length

    def encode(self, rows: Sequence[Any], kind: RowKind) -> Encoded:
        limit, word_starts = self._max_length, None
        if kind == "pair":
            pairs = [(first.encode(), second.encode()) for first, second in rows]
            sizes = [len(first) + 1 + len(second) for first, second in pairs]
            encoded = [self._pair(*pair) for pair in pairs]
        else:
            encoded = [(row if kind == "text" else " ".join(row)).encode() for row in rows]
            sizes = list(map(len, encoded))
            if limit is not None:
                encoded = [row[:limit] for row in encoded]
        lengths = np.fromiter(map(len, encoded), np.int64, len(rows))
        if kind == "words":
            word_starts = np.fromiter(chain.from_iterable(self._word_starts(row)[:limit] for row in rows), np.int64)
        cut = int(np.count_nonzero(lengths < sizes))
        return Encoded(np.frombuffer(b"".join(encoded), np.uint8), lengths, cut, word_starts=word_starts)

    def decode(self, ids: list[int]) -> list[str]:
        """A character is shown at its first byte, and its other bytes as empty strings."""
        pieces: list[str] = []
        for character in bytes(each if 0 <= each < 256 else PAIR_BYTE for each in ids).decode(errors="surrogateescape"):
            if "\udc80" <= character <= "\udcff":
                pieces.append(f"<{ord(character) - 0xDC00:02X}>")
            else:
                pieces += [character] + [""] * (len(character.encode()) - 1)
        return pieces

    def convert_tokens_to_string(self, pieces: list[str]) -> str:
        """Running text from what `decode` gave. The name is that of transformers' tokenizers."""
        return "".join(pieces)

    def _pair(self, first: bytes, second: bytes) -> bytes:
        if self._max_length is not None:
            # The longer text gives way first, as it does in tokenizers.
            room = self._max_length - 1
            first = first[: max(room - len(second), (room + 1) // 2)]
            second = second[: room - len(first)]
        return first + bytes([PAIR_BYTE]) + second

    @staticmethod
    def _word_starts(words: list[str]) -> list[int]:
        starts: list[int] = []
        for at, word in enumerate(words):
            size = len(word.encode())
            starts += [at if size else -1] + [-1] * size
        return starts[:-1]


class HuggingFaceEncoder:
    """A tokenizer from the `tokenizers` library.

    `definition` is the text of a tokenizer.json, and `settings` the contents of its tokenizer_config.json.
    """

    def __init__(self, name: str, definition: str, settings: Mapping[str, Any], max_length: int | None) -> None:
        self._name, self._settings, self._max_length = name, settings, max_length
        self._tokenizer = tokenizer = parse_tokenizer(name, definition)
        # A saved tokenizer may carry settings that would cut or pad rows in silence.
        padding = tokenizer.padding or {}
        tokenizer.no_padding()
        tokenizer.no_truncation()
        end = self._special(settings.get("eos_token"), *_END_TOKENS)
        pad = self._special(settings.get("pad_token"), padding.get("pad_token"), *_PAD_TOKENS)
        self.pad_id = next(each for each in (pad, end, 0) if each is not None)
        self._appended = tokenizer.encode("").ids[-1:]
        self.opening = opening_token(tokenizer)
        self.identity = hashlib.sha256(definition.encode()).hexdigest()
        self._dtype: Any = None
        self._has_type_ids = any(tokenizer.encode("", "").type_ids)
        # Byte-level vocabularies spell a word inside a sentence with its leading space.
        splitter = tokenizer.pre_tokenizer
        self._is_byte_level = bool(splitter) and b'"ByteLevel"' in splitter.__getstate__()
        self._unspaced = {"", *(token.content for token in tokenizer.get_added_tokens_decoder().values())}
        if max_length is not None:
            tokenizer.enable_truncation(max_length)

    @property
    def frame(self) -> Frame:
        return Frame(self.opening, end_token(self._name, self._tokenizer, self._settings) or "")

    @property
    def separator(self) -> int | None:
        token = end_token(self._name, self._tokenizer, self._settings)
        end: int | None = None if token is None else self._tokenizer.token_to_id(token)
        return None if self._appended == [end] else end

    def encode(self, rows: Sequence[Any], kind: RowKind) -> Encoded:
        tokenizer = self._tokenizer
        added = tokenizer.num_special_tokens_to_add(kind == "pair")
        if self._max_length is not None and self._max_length < added + 1 + (kind == "pair"):
            raise SettingsError(f"--max-length {self._max_length} leaves no room beside {added} special tokens.")
        if self._dtype is None:
            self._dtype = np.uint16 if max(tokenizer.get_vocab().values()) < 2**16 else np.int32
        try:
            if kind == "words":
                spaced = [list(map(self._spaced, row)) for row in rows] if self._is_byte_level else list(rows)
                encodings = tokenizer.encode_batch(spaced, is_pretokenized=True)
            else:
                encodings = tokenizer.encode_batch_fast(list(rows))
        except Exception as error:
            raise SettingsError(f"The tokenizer {self._name} failed: {error}") from None
        lengths = np.fromiter(map(len, encodings), np.int64, len(rows))
        ids = np.fromiter(chain.from_iterable(each.ids for each in encodings), self._dtype)
        cut = sum(1 for at in np.flatnonzero(lengths == (self._max_length or -1)).tolist() if encodings[at].overflowing)
        type_ids = word_starts = None
        if kind == "pair" and self._has_type_ids:
            type_ids = np.fromiter(chain.from_iterable(each.type_ids for each in encodings), np.uint8)
        if kind == "words":
            word_starts = np.fromiter(chain.from_iterable(_first_tokens(each.word_ids) for each in encodings), np.int64)
        return Encoded(ids, lengths, cut, type_ids, word_starts)

    @property
    def id_count(self) -> int:
        return int(max(self._tokenizer.get_vocab().values())) + 1

    def decode(self, ids: list[int]) -> list[str]:
        return [(self._tokenizer.id_to_token(each) if 0 <= each < 2**32 else None) or f"<{each}>" for each in ids]

    @property
    def convert_tokens_to_string(self) -> Callable[[list[str]], str] | None:
        """As `ByteEncoder`'s, if the tokenizer says how."""
        return getattr(self._tokenizer.decoder, "decode", None)

    def _spaced(self, word: str) -> str:
        """The first word too, as with `add_prefix_space=True`, which word lists need in transformers."""
        return word if word in self._unspaced or word[0] == " " else f" {word}"

    def _special(self, *candidates: Any) -> int | None:
        ids = (self._tokenizer.token_to_id(token) for token in filter(None, map(token_text, candidates)))
        return next((int(each) for each in ids if each is not None), None)


def parse_tokenizer(name: str, definition: str) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise SettingsError(f"{name} is not a tokenizer.json file: {error}.") from None


def token_text(setting: Any) -> str | None:
    """A token as tokenizer_config.json has it: a string, or an object with its `content`."""
    text = setting.get("content") if isinstance(setting, dict) else setting
    return text if isinstance(text, str) else None


def opening_token(tokenizer: Any) -> str:
    """The special token that a tokenizer puts before each text, or an empty string."""
    added = tokenizer.encode("").tokens
    if not added or added[0] not in (token.content for token in tokenizer.get_added_tokens_decoder().values()):
        return ""
    # Some add only an end. An added token is a text that any of them can encode.
    return str(added[0]) if tokenizer.encode(added[0]).sequence_ids[0] is None else ""


def end_token(name: str, tokenizer: Any, settings: Mapping[str, Any]) -> str | None:
    """The token that ends a text: the one that the settings name, else the only one that could be meant."""
    if (named := token_text(settings.get("eos_token"))) and tokenizer.token_to_id(named) is not None:
        return named
    found = [token for token in _END_TOKENS if tokenizer.token_to_id(token) is not None]
    # Gemma has `</s>` as an HTML tag, beside its special `<eos>`.
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    for likelier in (tokenizer.encode("").tokens[-1:], special):
        found = [token for token in found if token in likelier] or found
    if len(found) > 1:
        raise SettingsError(
            f"The tokenizer {name} has {' and '.join(found)}, and does not say which ends a text. "
            f"Name it, as in --end-token '{found[-1]}', or put the model's tokenizer_config.json beside it."
        )
    return next(iter(found), None)


def _first_tokens(words: list[int | None]) -> list[int]:
    return [-1 if word is None or word == before else word for before, word in zip([None, *words], words, strict=False)]
