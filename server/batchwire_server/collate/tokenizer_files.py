"""The files of a tokenizer, found by its path or its name on the Hugging Face Hub."""

import json
import logging
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from batchwire.errors import SettingsError
from batchwire_server.collate.tokenize import ByteEncoder, Encoder, HuggingFaceEncoder, parse_tokenizer

_DOWNLOAD_SECONDS = 180
# Its arguments are the repository, the revision, and the files, of which only tokenizer.json must exist.
_DOWNLOAD = """
import sys
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError
for file in sys.argv[3:]:
    try:
        hf_hub_download(sys.argv[1], file, revision=sys.argv[2])
    except Exception as error:
        is_absent = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
        if file == "tokenizer.json" or not is_absent:
            sys.exit(" ".join(str(error).split()))
"""
_DEFINITION, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


class TokenizerFiles(NamedTuple):
    """A tokenizer as it is saved."""

    name: str
    definition: str  # The text of tokenizer.json.
    settings: dict[str, Any]  # Those of tokenizer_config.json.


def load_encoder(name: str | None, max_length: int | None, end_token: str | None = None) -> Encoder:
    if name is None:
        return ByteEncoder(max_length)
    return HuggingFaceEncoder(*read_tokenizer(name, end_token), max_length)


def read_tokenizer(name: str, end_token: str | None = None) -> TokenizerFiles:
    path = _definition_path(name)
    try:
        definition, settings = path.read_text("utf-8-sig"), _settings(path)
    except (OSError, ValueError, TypeError) as error:
        raise SettingsError(f"Cannot read the tokenizer {name}: {error}.") from None
    if end_token is not None:
        if parse_tokenizer(name, definition).token_to_id(end_token) is None:
            raise SettingsError(f"--end-token {end_token!r} is not one token of {name}. Spell it as in {_DEFINITION}.")
        settings["eos_token"] = end_token
    return TokenizerFiles(name, definition, settings)


def chat_templates(name: str) -> dict[str, str]:
    """A tokenizer's chat templates by name, of which the usual one is `default`. Files win over the settings."""
    path = _definition_path(name)
    try:
        saved = _settings(path).get("chat_template") or {}
        if _is_on_hub(name) and (cause := _fetch_templates(name, path.parent.name)) and not saved:
            raise SettingsError(
                f"The {_TEMPLATE} of {name} could not be downloaded: {cause} Or give a file with --chat-template."
            )
        files = {file.stem: file for file in sorted(path.parent.glob("additional_chat_templates/*.jinja"))}
        files["default"] = path.with_name(_TEMPLATE)
        if found := {key: file.read_text("utf-8-sig") for key, file in files.items() if file.is_file()}:
            return found
        if isinstance(saved, list):
            return {each["name"]: each["template"] for each in saved}
        return {"default": saved} if isinstance(saved, str) else dict(saved)
    except SettingsError:
        raise
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise SettingsError(f"Cannot read the chat template of {name}: {error!r}.") from None


@cache
def _fetch_templates(name: str, revision: str) -> str | None:
    """Returns the cause of a failure. The Hub's cache remembers which files do not exist, so each is asked for once."""
    unknown = [file for file in (_TEMPLATE, _TOOL_TEMPLATE) if _cached(name, file, revision) is None]
    cause = _download(name, revision, unknown) if unknown else None
    return None if _cached(name, _TEMPLATE, revision) is not None else cause


def _settings(definition: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for neighbour in map(definition.with_name, ("special_tokens_map.json", _SETTINGS)):
        if neighbour.is_file():
            settings.update(json.loads(neighbour.read_text("utf-8-sig")))
    return settings


def _definition_path(name: str) -> Path:
    """Of a name on the Hub, a copy already on disk wins, so a restart needs no network and gives the same ids."""
    if not _is_on_hub(name):
        path = Path(name).expanduser()
        return path / _DEFINITION if path.is_dir() else path
    cause = None
    if not isinstance(_cached(name, _DEFINITION), str):
        logging.getLogger("batchwire").info("Downloading the tokenizer %s.", name)
        cause = _download(name, "main", [_DEFINITION, _SETTINGS])
    if cause is None and isinstance(cached := _cached(name, _DEFINITION), str):
        return Path(cached)
    raise SettingsError(
        f"The tokenizer {name!r} is not a file or folder here, and its tokenizer.json could not be downloaded: {cause}"
    )


def _is_on_hub(name: str) -> bool:
    path = Path(name).expanduser()
    return not path.exists() and bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and path.suffix != ".json"


def _cached(name: str, file: str, revision: str | None = None) -> object:
    """The file's path, or `None` if it was never asked for. Anything else means that the Hub has no such file."""
    from huggingface_hub import try_to_load_from_cache

    try:
        return try_to_load_from_cache(name, file, revision=revision)
    except ValueError:  # The download has the words for a name that cannot be one.
        return None


def _download(name: str, revision: str, files: Sequence[str]) -> str | None:
    """Returns the cause of a failure. A download leaves threads and sockets behind, which workers must not inherit."""
    command = [sys.executable, "-P", "-c", _DOWNLOAD, name, revision, *files]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_DOWNLOAD_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return f"no answer in {_DOWNLOAD_SECONDS} s."
    return result.stderr.strip().rpartition("\n")[2] if result.returncode else None
