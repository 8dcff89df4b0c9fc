"""The import of a Python target, which must not be the run of a training script."""

import importlib
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from batchwire.errors import SettingsError
from batchwire.offloading.marks import MARK, ON_CALL
from batchwire_server.sources.python.pinning import is_pinned, pinned

logger = logging.getLogger("batchwire")

_GUARD = re.compile(rb"""__name__\s*[=!]=\s*["']__main__|__main__["']\s*[=!]=\s*__name__""")
_ADVICE = (
    'The server imports the script. Put what trains under `if __name__ == "__main__":`, with the parsing of its flags, '
    "and leave the imports and the definitions outside."
)


def import_target(where: str, attribute: str) -> ModuleType:
    name = _name_for(Path(where).absolute()) if where.endswith(".py") else where
    with _watched(name, where, attribute):
        return _import_file(name, Path(where).absolute()) if where.endswith(".py") else _import_module(where)


@contextmanager
def _watched(name: str, where: str, attribute: str) -> Iterator[None]:
    has_warned = False

    def target() -> Any:
        return vars(sys.modules[name]).get(attribute) if name in sys.modules else None

    def source() -> bytes:
        with suppress(OSError, KeyError, AttributeError, TypeError):
            return Path(where if where.endswith(".py") else str(sys.modules[name].__file__)).read_bytes()
        return b""

    def on_call(called: object) -> None:
        if called is target() and not _GUARD.search(source()):
            raise SettingsError(f"importing {where} runs {attribute}, and would go on to train. {_ADVICE}")

    def on_step(*_: object) -> None:
        nonlocal has_warned
        if hasattr(target(), MARK):
            raise SettingsError(f"importing {where} starts to train. {_ADVICE}")
        if not has_warned:  # It may be fitting something small that its data needs.
            has_warned = True
            logger.warning("Importing %s steps an optimizer, and nothing is served until that ends. %s", where, _ADVICE)

    token = ON_CALL.set(on_call)
    try:
        with register_optimizer_step_pre_hook(on_step):
            yield
    except SettingsError:
        raise
    except (Exception, SystemExit) as error:
        is_script = re.search(rb"parse_args\(|init_process_group\(|\.fit\(|\.backward\(", text := source())
        if is_script and not _GUARD.search(text):
            error.add_note(f"{where} has no main guard. {_ADVICE}")
        raise
    finally:
        ON_CALL.reset(token)


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    sys.argv = [name]  # Its argument parser must not meet this process's arguments.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise SettingsError(f"there is no module {name!r} in {os.getcwd()} or among the installed packages.") from None


def _name_for(path: Path) -> str:
    name = path.stem
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    return name


def _import_file(name: str, path: Path) -> ModuleType:
    if not (path.is_file() or is_pinned(path)):
        raise SettingsError(f"there is no file {path}.")
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    loader = pinned(spec).loader
    assert loader is not None
    # As `python app.py` would have them, so that its own imports and its argument parser work.
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
