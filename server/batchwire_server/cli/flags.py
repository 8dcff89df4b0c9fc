"""Flags from the settings models, so that each setting is defined once."""

import inspect
import types
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import typer
from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

from batchwire_server.config.sampling import sampling_model
from batchwire_server.sources.registry import flag_of

Command = TypeVar("Command", bound=Callable[..., None])

Url = Annotated[str, typer.Argument(metavar="URL", help="The server, such as http://cpu-box:8470.")]
Dataset = Annotated[str, typer.Argument(metavar="DATASET", help="The name that it is served under.")]
Token = Annotated[str | None, typer.Option(help="Default: BATCHWIRE_TOKEN, which stays out of process lists.")]
Authority = Annotated[
    str | None, typer.Option(help="A PEM file of the authority that signed the certificate. Default: BATCHWIRE_CA.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]


SamplingFlags = sampling_model("SamplingFlags", sampler_by_name=True)


def flags_from(
    model: type[BaseModel], panel: str, leave_out: Collection[str] = (), only: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Gives a command that takes `**options` one flag per field. A flag that was not passed arrives as `None`."""
    names = [name for name in only or model.model_fields if name not in leave_out]

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
        flags = [_flag(name, model.model_fields[name], panel) for name in names]
        command.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
        command.__annotations__.update({flag.name: flag.annotation for flag in flags})
        return command

    return decorate


def given(model: type[BaseModel], options: Mapping[str, Any]) -> dict[str, Any]:
    passed = {name: value for name, value in options.items() if value not in (None, [], ())}
    return {name: value for name, value in passed.items() if name in model.model_fields}


def _flag(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    kind: Any = field.annotation
    if get_origin(kind) in (Union, types.UnionType):
        kind = get_args(kind)[0]
    word, metavar = name.replace("_", "-"), None
    flag = flag_of(name, field)
    if isinstance(extra := field.json_schema_extra, dict):  # It may be repeated, and the model reads the texts.
        kind, metavar = list[str], str(extra["metavar"])
    if get_origin(kind) is Literal:
        kind, metavar = str, "|".join(get_args(kind))
    if kind is bool:  # Both ways, so that a flag can overrule a variable or a file.
        flag += f"/--{word[3:]}" if word.startswith("no-") else f"/--no-{word}"
    shown = str(field.default) if isinstance(field.default, str | int | float) and field.default else False
    option = typer.Option(flag, help=field.description, metavar=metavar, show_default=shown, rich_help_panel=panel)
    annotation = Annotated[(str if kind is SecretStr else kind) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
