"""The options that source kinds share. Flags and the tables of batchwire.toml follow from the kinds' options."""

import os
import re
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from batchwire_server.sources.storage.urls import is_url

COMPRESSED_ENDING = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)


class SourceOptions(BaseModel):
    """The options of every kind of source."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    source: str = Field(
        "", description="A data file, a glob or folder of shards, an image folder, a URL of one, or app.py:attr."
    )
    on_error: Literal["raise", "skip"] = Field("raise", description="Stop at a bad sample, or skip and count it.")
    fingerprint: str | None = Field(
        None, description="Names this version of the data in checkpoints. Default: a digest of the content."
    )
    holdout: float | None = Field(
        None, gt=0, lt=1, description="Set aside this share of the samples, such as 0.02, and serve it as NAME.holdout."
    )

    @field_validator("*", mode="before")
    @classmethod
    def _not_a_switch(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation == int | None:
            raise ValueError("must be a number, not true or false")  # Pydantic would take `crop = true` for one pixel.
        return value

    def relative_to(self, folder: Path) -> Self:
        """The same options, with relative paths taken from `folder`. URLs, module and tokenizer names stay."""
        names = ("tokenizer", "chat_template")  # Each may be a name on the Hub.
        keys = ("source", "labels_from", "images", *names)
        given = {name: path for name in keys if (path := getattr(self, name, None))}
        paths = {name: str(folder / Path(path).expanduser()) for name, path in given.items() if not is_url(path)}
        if (python := split_python_target(self.source)) and not python[0].endswith(".py"):
            del paths["source"]
        paths = {name: path for name, path in paths.items() if name not in names or os.path.exists(path)}
        return self.model_copy(update=paths)


class LabelOptions(SourceOptions):
    """The options of a source that has classes."""

    labels_from: str | None = Field(
        None, description="Take the label ids from this training file, or from a .json or .txt list of names."
    )


class PackOptions(SourceOptions):
    """The options of a source whose samples may be documents."""

    pack: int | None = Field(None, ge=2, description="Pack documents into rows of this many tokens.")


def split_python_target(source: str) -> tuple[str, str] | None:
    """(file or module, attribute), or `None` where `source` names data."""
    if is_url(source):
        return None
    where, colon, attribute = source.rpartition(":")
    if colon and (where.endswith(".py") or all(part.isidentifier() for part in f"{where}.{attribute}".split("."))):
        return where, attribute
    if source.endswith(".py"):
        return source, ""
    return None
