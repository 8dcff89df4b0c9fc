"""The files of a tokenizer, found by its path or its name on the Hugging Face Hub."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from batchwire.errors import SettingsError
from batchwire_server.collate.tokenize import ByteEncoder, Encoder, HuggingFaceEncoder

_DOWNLOAD_SECONDS = 180
_DOWNLOAD = """
import sys
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import EntryNotFoundError
try:
    path = hf_hub_download(sys.argv[1], "tokenizer.json")
except Exception as error:
    sys.exit(" ".join(str(error).split()))
try:
    hf_hub_download(sys.argv[1], "tokenizer_config.json")
except EntryNotFoundError:
    pass
print(path)
"""


def load_encoder(name: str | None, max_length: int | None) -> Encoder:
    if name is None:
        return ByteEncoder(max_length)
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    elif not path.exists() and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and path.suffix != ".json":
        path = _from_hub(name)
    settings: dict[str, Any] = {}
    try:
        definition = path.read_text("utf-8-sig")
        for neighbour in (path.with_name("special_tokens_map.json"), path.with_name("tokenizer_config.json")):
            if neighbour.is_file():
                settings.update(json.loads(neighbour.read_text("utf-8-sig")))
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read the tokenizer {name}: {error}.") from None
    return HuggingFaceEncoder(name, definition, settings, max_length)


def _from_hub(name: str) -> Path:
    """A copy already on disk wins, so a restart needs no network and gives the same ids."""
    from huggingface_hub import try_to_load_from_cache

    try:
        if isinstance(cached := try_to_load_from_cache(name, "tokenizer.json"), str):
            return Path(cached)
        logging.getLogger("batchwire").info("Downloading the tokenizer %s.", name)
        # A download leaves threads and sockets behind, which workers must not inherit.
        command = [sys.executable, "-P", "-c", _DOWNLOAD, name]
        result = subprocess.run(command, capture_output=True, text=True, timeout=_DOWNLOAD_SECONDS, check=False)
        if result.returncode == 0:
            return Path(result.stdout.splitlines()[-1])
        cause = result.stderr.strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_DOWNLOAD_SECONDS} s."
    except ValueError as error:
        cause = str(error)
    raise SettingsError(
        f"The tokenizer {name!r} is not a file or folder here, and its tokenizer.json could not be downloaded: {cause}"
    )
