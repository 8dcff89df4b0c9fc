"""Targets: what to serve under which names, from the command line and from batchwire.toml."""

import glob
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, Field

from batchwire.errors import SettingsError
from batchwire_server.config.server import PATH_SETTINGS, validated
from batchwire_server.sources.options import COMPRESSED_ENDING, SourceOptions, split_python_target
from batchwire_server.sources.python.options import PythonOptions
from batchwire_server.sources.registry import DatasetConfig, as_flags
from batchwire_server.sources.storage.urls import is_url, shown

_NAME = re.compile(r"\w[\w.-]*")
_PYTHON_OPTIONS = set(PythonOptions.model_fields)
_CALL_OPTIONS = {"args", "params"}


class MixConfig(BaseModel):
    """A target that mixes other targets."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    mix: dict[str, float] = Field(description="The weight of each part, by its dataset's name.")
    epoch_size: int | None = Field(None, ge=1, description="Draws per epoch. Default: the sum of the parts.")
    schedule: dict[int, dict[str, float]] | None = Field(None, description="The weights from each of these draws on.")


@dataclass(frozen=True)
class Pickled:
    """An object that `serve_locally` hands to the server it starts. No request can make one."""

    path: str
    sys_path: list[str]
    options: PythonOptions = field(default_factory=PythonOptions.model_construct)


Target = SourceOptions | MixConfig | Pickled


def parse_targets(arguments: Sequence[str], options: Mapping[str, Any]) -> tuple[dict[str, Target], dict[str, Any]]:
    """The targets that `[NAME=]TARGET` arguments name, and the server settings in any TOML file among them."""
    targets: dict[str, Target] = {}
    settings: dict[str, Any] = {}
    unused = set(options)
    for argument in arguments:
        name, equals, source = argument.partition("=")
        if not equals or not _NAME.fullmatch(name) or _is_path(argument):
            name, source = "", argument
        if shown(source).lower().endswith(".toml"):
            if is_url(source):
                raise SettingsError(f"{shown(source)} is a URL. Download the TOML file, and name its path.")
            if name:
                raise SettingsError(f"{source} names its own datasets. Leave out {name}=.")
            found, table = read_toml(Path(source))
            settings.update(table)
        else:
            python = split_python_target(source)
            own = {
                key: value
                for key, value in options.items()
                if (key in _PYTHON_OPTIONS if python else key not in _CALL_OPTIONS)
            }
            unused -= set(own)
            config = validated(DatasetConfig, {**own, "source": source}, f"the options for {shown(source)}")
            found = {name or _default_name(source): config}
        for name in found.keys() & targets.keys():
            raise SettingsError(f"Two datasets are named {name!r}. Name one yourself: NAME={shown(source)}")
        targets.update(found)
    if unused & _CALL_OPTIONS:
        raise SettingsError(
            f"{as_flags(unused & _CALL_OPTIONS)} can only be used with a function named on the command line, such as "
            "app.py:make_loader. In a TOML file, give the dataset args and params."
        )
    if "cache_samples" in unused:
        raise SettingsError(
            "--cache-samples can only be used with an image folder named on the command line. In a TOML file, give "
            "the folder cache_samples. In Python, use Pipeline(..., cache=True)."
        )
    if unused:
        raise SettingsError(f"{as_flags(unused)} can only be used with a data file named on the command line.")
    return targets, settings


def _is_path(argument: str) -> bool:
    """Whether the `=` in an argument belongs to the name of a file or a folder, as in `year=2024/*.csv`."""

    def matches(pattern: str) -> bool:
        return os.path.exists(pattern) or any(glob.iglob(pattern, recursive=True))

    source, top = argument.partition("=")[2], argument.partition("/")[0]
    if is_url(source):
        return False
    # The folder is enough, so that a range of shards is found, and a mistyped file is reported under its whole path.
    return matches(argument) or (not top.endswith("=") and matches(f"{top}/") and not matches(source))


def _default_name(source: str) -> str:
    if python := split_python_target(source):
        name = python[1].rpartition(".")[2]
    else:
        path = Path(unquote(shown(source)).rpartition("://")[2]) if is_url(source) else Path(source).absolute()
        stem = path.name if not is_url(source) and path.exists() else re.split(r"[*?\[]", path.name)[0]
        folders = [part for part in path.parent.parts if "*" not in part or not is_url(source)]
        name = Path(COMPRESSED_ENDING.sub("", stem)).stem.strip("-_. ") or "".join(folders[-1:])
    return re.sub(r"[^\w.-]+", "-", name).lstrip("-.") or "data"


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise SettingsError(f"{name!r} cannot name a dataset. Use letters, digits, '_', '-' and '.'.")
    return name


def read_toml(path: Path) -> tuple[dict[str, Target], dict[str, Any]]:
    """Paths in the file are relative to the file."""
    if not (document := _parse_toml(path)):
        raise SettingsError(f"{path} is empty. Give each dataset a [datasets.NAME] table with a source.")
    settings, tables = document.pop("server", {}), document.pop("datasets", {})
    if document or not isinstance(settings, dict) or not isinstance(tables, dict):
        found = ", ".join(document) or "something else"
        raise SettingsError(f"{path} may hold a [server] table and [datasets.NAME] tables, but holds {found}.")
    folder = path.absolute().parent
    for key in PATH_SETTINGS:
        if isinstance(settings.get(key), str):
            settings[key] = str(folder / Path(settings[key]).expanduser())
    targets = {
        check_name(name): _read_table(table, f"[datasets.{name}] of {path}", folder) for name, table in tables.items()
    }
    return targets, settings


def _parse_toml(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    lines = re.split(r"\r\n?|\n", text)
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        # A pasted curly quote or no-break space looks right on the screen. The line is not shown: it may hold a token.
        place = re.search(r"at line (\d+), column (\d+)", str(error))
        found = lines[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
        hint = "" if found.isascii() else f" The character there is a {unicodedata.name(found, ascii(found))}."
        raise SettingsError(f"{path} is not valid TOML: {error}.{hint}") from None


def _read_table(table: Any, where: str, folder: Path) -> Target:
    if isinstance(table, dict) and "mix" in table:
        return validated(MixConfig, table, where)
    if not isinstance(table, dict) or not table.get("source"):
        raise SettingsError(f"{where} must be a table with a source, or with a mix.")
    config = validated(DatasetConfig, table, where)
    if split_python_target(config.source) and (extra := set(table) - _PYTHON_OPTIONS):
        raise SettingsError(f"In {where}, {', '.join(sorted(extra))} can only be used with a data file.")
    if not split_python_target(config.source) and (extra := set(table) & _CALL_OPTIONS):
        raise SettingsError(f"In {where}, {', '.join(sorted(extra))} can only be used with a Python function.")
    return config.relative_to(folder)


def python_options(target: Target) -> PythonOptions | None:
    """`None` for a target that is not user code."""
    if isinstance(target, Pickled):
        return target.options
    if isinstance(target, MixConfig) or not split_python_target(target.source):
        return None
    return PythonOptions(**target.model_dump(exclude_unset=True, include=_PYTHON_OPTIONS))
