"""Texts as tokens, with a mask of those that lie in given spans of characters."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SettingsError
from batchwire_server.collate.tokenize import end_token, opening_token, parse_tokenizer, token_text
from batchwire_server.collate.tokenizer_files import TokenizerFiles
from batchwire_server.sources.tables.tuning.template import Rendered

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Marked(NamedTuple):
    """One text's tokens."""

    ids: NDArray[Any]
    learnt: NDArray[np.bool_]


class SpanTokenizer(Protocol):
    """The interface of a tokenizer that knows where in the text each token lies."""

    special: dict[str, str]  # By the names that chat templates know them by, such as `bos_token`.
    added: list[str]
    opening: str  # The special token that it puts before a plain text, if any.
    is_bare: bool  # It came with no settings, so a token that it does not name may exist all the same.

    def end_token(self) -> str | None: ...

    def ending(self) -> str | None:
        """What to write after a plain text, so that it ends with the end token. `None` if there is no such token."""

    def mark(self, texts: Sequence[Rendered], *, is_chat: bool) -> list[Marked]:
        """A chat template prints the special tokens itself. A plain text gets those of the tokenizer."""


class ByteSpans:
    """The tokenizer whose ids are UTF-8 bytes."""

    def __init__(self) -> None:
        self.special: dict[str, str] = {}
        self.added: list[str] = []
        self.opening = ""
        self.is_bare = False

    def end_token(self) -> str | None:
        return None

    def ending(self) -> str | None:
        return None

    def mark(self, texts: Sequence[Rendered], *, is_chat: bool) -> list[Marked]:
        marked = []
        for text, spans in texts:
            ids = np.frombuffer(text.encode(), np.uint8)
            characters = np.cumsum(ids & 0xC0 != 0x80)
            marked.append(Marked(ids, _in_spans(characters - 1, characters, spans)))
        return marked


class HuggingFaceSpans:
    """A tokenizer from the `tokenizers` library, with the settings that transformers lays over its file."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._name, self._settings = files.name, files.settings
        self._tokenizer = tokenizer = parse_tokenizer(files.name, files.definition)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        extra = files.settings.get("extra_special_tokens")
        named = {**files.settings, **(extra if isinstance(extra, dict) else {})}
        self.special = {key: text for key in named if key.endswith("_token") and (text := token_text(named[key]))}
        self.is_bare = files.settings.keys() <= {"eos_token"}
        self._add_tokens()
        self._split_as_transformers()
        self.added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        self.opening = opening_token(tokenizer)
        self._dtype = np.uint16 if max(tokenizer.get_vocab().values()) < 2**16 else np.int32

    def end_token(self) -> str | None:
        if (token := end_token(self._name, self._tokenizer, self._settings)) and token not in self.added:
            self._tokenizer.add_special_tokens([token])
            self.added.append(token)
        return token

    def ending(self) -> str | None:
        token = self.end_token()
        return "" if self._tokenizer.encode("").tokens[-1:] == [token] else token

    def mark(self, texts: Sequence[Rendered], *, is_chat: bool) -> list[Marked]:
        try:
            encodings = self._tokenizer.encode_batch([text for text, _ in texts], add_special_tokens=not is_chat)
        except Exception as error:  # The library raises nothing narrower.
            raise SettingsError(f"The tokenizer {self._name} failed: {error}") from None
        marked = []
        for encoding, (_, spans) in zip(encodings, texts, strict=True):
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            # A token that the tokenizer appends is at (0, 0), and belongs to the end.
            ends = np.maximum.accumulate(ends)
            marked.append(Marked(np.array(encoding.ids, self._dtype), _in_spans(starts, ends, spans)))
        return marked

    def _add_tokens(self) -> None:
        """Those that only the settings list, which would otherwise be split as plain text."""
        from tokenizers import AddedToken

        known = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
        saved = self._settings.get("added_tokens_decoder") or {}
        tokens = [saved[key] for key in sorted(saved, key=int)]
        tokens += [
            {"content": text, "special": True, "normalized": False}
            for text in self.special.values()
            if self._tokenizer.token_to_id(text) is not None
        ]
        for token in tokens:
            if token["content"] not in known:
                known.add(token["content"])
                flags = {flag: token[flag] for flag in _FLAGS if flag in token}
                self._tokenizer.add_tokens([AddedToken(token["content"], **flags)])

    def _split_as_transformers(self) -> None:
        """It builds these two classes anew, and so splits some spaces otherwise than their files say."""
        from tokenizers import pre_tokenizers

        tokenizer, settings = self._tokenizer, self._settings
        kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
        if kind == "LlamaTokenizer" and _steps(tokenizer.normalizer) == ["Prepend", "Replace"]:
            # Older files put a space after every special token.
            scheme = "always" if settings.get("legacy") else "first"
            scheme = "never" if settings.get("add_prefix_space") is False else scheme
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        elif kind == "GPT2Tokenizer" and _steps(tokenizer.pre_tokenizer) == ["Digits", "ByteLevel"]:
            # SmolLM's file keeps the spaces before a digit together.
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))


def _steps(stage: Any) -> list[str]:
    """The types in a sequence of normalizers or of pre-tokenizers."""
    saved = json.loads(stage.__getstate__()) if stage else {}
    return [step["type"] for step in saved.get("normalizers") or saved.get("pretokenizers") or ()]


def _in_spans(starts: NDArray[Any], ends: NDArray[Any], spans: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
    """Any token that overlaps a span. It goes by their ends, since some tokenizers leave spaces out of the offsets."""
    inside = np.zeros(len(ends), np.bool_)
    for start, end in spans:
        if end > start:
            first, stop = np.searchsorted(ends, (start, end), "right").tolist()
            inside[first : stop + (stop < len(ends) and starts[stop] < end)] = True
    return inside
