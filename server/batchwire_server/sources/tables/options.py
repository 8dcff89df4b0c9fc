"""The options of a table."""

import codecs
import csv
import io
from collections.abc import Iterable
from typing import Literal

from pydantic import Field, field_validator

from batchwire_server.sources.options import LabelOptions
from batchwire_server.sources.tables.tuning.options import TuningOptions

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


class TableOptions(LabelOptions, TuningOptions):
    """The options by which a table's rows become samples. Columns go by name, or by position from 0."""

    text: list[str] = Field([], description="A column of text, or of word lists. Repeat it for several columns.")
    combine: Literal["pair", "separate", "join"] | None = Field(
        None,
        description="Several text columns become one pair, a field each, or one document. "
        "Default: join when packing, pair for two columns and a label, else separate.",
    )
    tokens: str | None = Field(None, description="A column of ready token ids.")
    features: list[str] = Field(
        [],
        description="A column of numbers, or of number lists. Repeat it, or give a pattern such as 'pixel*'.",
    )
    categories: list[str] = Field(
        [], description="A column of categories and its values, as Sex=female,male. Each is a feature of 0 or 1."
    )
    missing: list[str] = Field(
        [], description="The number, or nan, for a missing feature: 0 for all columns, or Age=28 for one. Repeatable."
    )
    label: list[str] = Field([], description="The target column. Repeat it for one 0/1 or float column per target.")
    label_kind: Literal["class", "multi", "float", "token"] | None = Field(
        None,
        description="One class, a set of classes, numbers, or one class per token. Default: from the values.",
    )

    tokenizer: str | None = Field(
        None, description="A Hugging Face tokenizer's name, folder or tokenizer.json. Default: UTF-8 bytes."
    )
    max_length: int | None = Field(None, ge=1, description="Cut each row to this many tokens. Default: cut nothing.")

    format: Literal["csv", "tsv", "jsonl", "json", "parquet", "arrow", "conll", "text", "tokens"] | None = Field(
        None, description="The file format. Default: from the file's name and first bytes."
    )
    records: str | None = Field(
        None, description="Where nested rows lie, as keys with dots between: data.paragraphs.qas. Default: at the top."
    )
    encoding: str | None = Field(None, description="The text encoding. Default: UTF-8, UTF-16 or Windows-1252.")
    separator: str | None = Field(None, description="The character between columns, or 'tab'. Default: detected.")
    header: bool | None = Field(None, description="Whether the table's first row names its columns. Default: detected.")
    skip_lines: int | None = Field(None, ge=0, description="Lines to skip above the table. Default: detected.")
    quotes: bool | None = Field(None, description='Whether " encloses fields, or is plain text. Default: detected.')
    escapes: bool | None = Field(None, description='Whether \\" stands for a quote. Default: detected.')
    decimal: Literal["point", "comma"] | None = Field(None, description="The decimal mark. Default: detected.")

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

    @field_validator("categories", "missing", mode="before")
    @classmethod
    def _settings(cls, value: object) -> object:
        """TOML may give one setting, a list of them, or a table by column."""
        if isinstance(value, dict):
            return [f"{name}={as_csv(each if isinstance(each, list) else [each])}" for name, each in value.items()]
        if isinstance(value, str | int | float):
            value = [value]
        return (
            [str(each) if type(each) in (int, float) else each for each in value] if isinstance(value, list) else value
        )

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


def as_csv(values: Iterable[object]) -> str:
    """Values as an option lists them: with commas between, and quotes around one that has a comma."""
    csv.writer(line := io.StringIO(), lineterminator="").writerow(values)
    return line.getvalue()
