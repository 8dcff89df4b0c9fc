"""The options of one dataset. The flags of `batchwire serve` and the tables of batchwire.toml follow from them."""

import codecs
import re
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}

COMPRESSED_ENDING = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
IMAGE_OPTIONS = ("resize", "crop", "center_crop", "keep_shape", "flip")


class DatasetConfig(BaseModel):
    """Where a dataset's rows come from, and how they become samples. Columns go by name, or by position from 0."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    source: str = Field(
        default="", description="A data file, a glob or folder of shards, an image folder, or app.py:attr."
    )

    text: list[str] = Field(
        default=[], description="A column of text, or of word lists. Repeat it for several columns."
    )
    combine: Literal["pair", "separate", "join"] | None = Field(
        default=None,
        description="Several text columns become one pair, a field each, or one document. "
        "Default: join when packing, pair for two columns and a label, else separate.",
    )
    tokens: str | None = Field(default=None, description="A column of ready token ids.")
    features: list[str] = Field(
        default=[],
        description="A column of numbers, or of number lists. Repeat it, or give a pattern such as 'pixel*'.",
    )
    label: list[str] = Field(
        default=[], description="The target column. Repeat it for one 0/1 or float column per target."
    )
    label_kind: Literal["class", "multi", "float", "token"] | None = Field(
        default=None,
        description="One class, a set of classes, numbers, or one class per token. Default: from the values.",
    )
    labels_from: str | None = Field(
        default=None, description="Take the label ids from this training file, or from a .json or .txt list of names."
    )

    tokenizer: str | None = Field(
        default=None, description="A Hugging Face tokenizer's name, folder or tokenizer.json. Default: UTF-8 bytes."
    )
    max_length: int | None = Field(
        default=None, ge=1, description="Cut each row to this many tokens. Default: cut nothing."
    )
    pack: int | None = Field(default=None, ge=2, description="Pack documents into rows of this many tokens.")

    format: Literal["csv", "tsv", "jsonl", "json", "parquet", "arrow", "text"] | None = Field(
        default=None, description="The file format. Default: from the file's name and first bytes."
    )
    encoding: str | None = Field(default=None, description="The text encoding. Default: UTF-8, UTF-16 or Windows-1252.")
    separator: str | None = Field(
        default=None, description="The character between columns, or 'tab'. Default: detected."
    )
    header: bool | None = Field(
        default=None, description="Whether the table's first row names its columns. Default: detected."
    )
    skip_lines: int | None = Field(default=None, ge=0, description="Lines to skip above the table. Default: detected.")
    quotes: bool | None = Field(
        default=None, description='Whether " encloses fields, or is plain text. Default: detected.'
    )
    decimal: Literal["point", "comma"] | None = Field(default=None, description="The decimal mark. Default: detected.")

    resize: int | None = Field(
        default=None,
        ge=1,
        description="Scale each image's shorter side to this. With no crop, keep the central square.",
    )
    crop: int | None = Field(default=None, ge=1, description="Cut a square of this size at a random place.")
    center_crop: int | None = Field(default=None, ge=1, description="Cut a square of this size from the centre.")
    keep_shape: bool = Field(default=False, description="Resize without cutting, for images that all have one shape.")
    flip: bool = Field(default=False, description="Mirror half of the images at random.")

    on_error: Literal["raise", "skip"] = Field(
        default="raise", description="Stop at a bad sample, or skip and count it."
    )
    fingerprint: str | None = Field(
        default=None, description="Names this version of the data in checkpoints. Default: a digest of the content."
    )

    @field_validator("text", "features", "label", mode="before")
    @classmethod
    def _columns(cls, value: object) -> object:
        if value is None:
            return []
        if isinstance(value, str | int):
            value = [value]
        return [cls._column(item) for item in value] if isinstance(value, list | tuple) else value

    @field_validator("tokens", mode="before")
    @classmethod
    def _column(cls, value: object) -> object:
        return str(value) if type(value) is int else value

    @field_validator("max_length", "pack", "skip_lines", "resize", "crop", "center_crop", mode="before")
    @classmethod
    def _not_a_switch(cls, value: object) -> object:
        if isinstance(value, bool):  # Pydantic would take `center_crop = true` for one pixel.
            raise ValueError("must be a number, not true or false")
        return value

    @field_validator("separator")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        if value is None:
            return None
        value = _SEPARATOR_NAMES.get(value.lower(), value)
        if len(value) != 1 or value in '"\r\n':
            raise ValueError("must be one character other than a quote or a line end, or 'tab'")
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        if value is None:
            return None
        try:
            "a".encode(value)
        except LookupError:
            raise ValueError("must be a text encoding that Python knows, such as utf-8, utf-16 or cp1252") from None
        return codecs.lookup(value).name

    def relative_to(self, folder: Path) -> Self:
        """The same options, with relative paths taken from `folder`. Module and tokenizer names stay as they are."""

        def resolved(path: str) -> str:
            return str(folder / Path(path).expanduser())

        changes = {}
        module, colon, attribute = self.source.rpartition(":")
        names_module = bool(colon) and all(part.isidentifier() for part in f"{module}.{attribute}".split("."))
        if self.source and (module.endswith(".py") or not names_module):
            changes["source"] = resolved(self.source)
        if self.labels_from:
            changes["labels_from"] = resolved(self.labels_from)
        if self.tokenizer and Path(resolved(self.tokenizer)).exists():
            changes["tokenizer"] = resolved(self.tokenizer)
        return self.model_copy(update=changes)
