"""The names that programs and scripts rely on: exports, arguments, commands and flags."""

import inspect
import io
import os
import re
import runpy
import sys
from contextlib import redirect_stdout, suppress
from importlib import import_module
from importlib.util import find_spec


def exports():
    """Each export and each public attribute of a class, with its parameters where it is a function."""
    found = {"batchwire.huggingface": None} if find_spec("batchwire.huggingface") else {}
    for package in map(import_module, ("batchwire", "batchwire_server")):
        for name in package.__all__:
            value = getattr(package, name)
            found[f"{package.__name__}.{name}"] = _parameters(value.__init__ if inspect.isclass(value) else value)
            for attribute in dir(value) if inspect.isclass(value) else ():
                if not attribute.startswith("_"):
                    found[f"{package.__name__}.{name}.{attribute}"] = _parameters(getattr(value, attribute))
    return found


def _parameters(value):
    """By name: the position, if it may be passed by that, and the default."""
    if not inspect.isfunction(value):
        return None
    return {
        one.name: {
            "position": place if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD) else None,
            "required": one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD),
            "default": None if one.default is one.empty else repr(one.default),
        }
        for place, one in enumerate(inspect.signature(value).parameters.values())
    }


def flags():
    """Each command's flags, as its help lists them."""
    os.environ["COLUMNS"] = os.environ["TERMINAL_WIDTH"] = "400"
    commands = re.findall(r"^[│|] (\w+)", _help().partition("Commands")[2], re.MULTILINE)
    rows = {command: re.findall(r"^[│|][ *]+((?:-[\w-]+ +)+)", _help(command), re.MULTILINE) for command in commands}
    return {command: set("".join(found).split()) for command, found in rows.items()}


def _help(*command):
    sys.argv = ["batchwire", *command, "--help"]
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        runpy.run_module("batchwire_server.cli", run_name="__main__")
    return re.sub(r"\x1b\[[\d;]*m", "", output.getvalue())  # Typer forces colour in some CI services.
