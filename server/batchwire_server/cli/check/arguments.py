"""The arguments with which `batchwire check` calls functions. No trainer is there, so `--arg` stands in for one."""

from collections.abc import Collection, Mapping, Sequence

from batchwire.errors import SettingsError
from batchwire_server.config.server import validated
from batchwire_server.config.targets import Target, python_options
from batchwire_server.sources.python.options import PythonOptions


def with_arguments(targets: Mapping[str, Target], flags: Sequence[str]) -> dict[str, Target]:
    """Unlike `serve`, it gives them to the functions of a TOML file too, which could not be tried otherwise."""
    if not flags:
        return dict(targets)
    args = validated(PythonOptions, {"args": flags}, "--arg").args
    if not (code := _python(targets)):
        raise SettingsError("--arg can only be used with a function, such as app.py:make_loader.")
    return {**targets, **{name: one.model_copy(update={"args": one.args | args}) for name, one in code.items()}}


def without_argument(targets: Mapping[str, Target], argument: str) -> dict[str, Target]:
    changed: dict[str, Target] = {}
    for name, one in _python(targets).items():
        args = {key: value for key, value in one.args.items() if key != argument}
        changed[name] = one.model_copy(update={"args": args, "params": [key for key in one.params if key != argument]})
    return changed


def how_to_call(missing: Sequence[str], opened: Collection[str]) -> str:
    attributes = {name: [one for one in opened if one.startswith(f"{name}.")] for name in missing}
    flags = " ".join(f"--arg {one}=VALUE" for name in missing for one in attributes[name] or [name])
    return (
        f"The function needs {', '.join(missing)}, and no trainer is here to pass any. Give a trainer's values: "
        f"{flags}\nOf an argparse.Namespace, give each attribute that is read: --arg NAME.ATTRIBUTE=VALUE."
    )


def _python(targets: Mapping[str, Target]) -> dict[str, PythonOptions]:
    return {name: one for name, one in targets.items() if isinstance(one, PythonOptions) and python_options(one)}
