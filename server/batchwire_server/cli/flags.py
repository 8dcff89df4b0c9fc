"""Flags from the settings models, so that each setting is defined once."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import typer
from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

Command = TypeVar("Command", bound=Callable[..., None])


def flags_from(model: type[BaseModel], panel: str, leave_out: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Gives a command that takes `**options` one flag per field. A flag that was not passed arrives as `None`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
        flags = [_flag(name, field, panel) for name, field in model.model_fields.items() if name not in leave_out]
        command.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
        command.__annotations__.update({flag.name: flag.annotation for flag in flags})
        return command

    return decorate


def given(model: type[BaseModel], options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in model.model_fields and value not in (None, [])}


def _flag(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    kind: Any = field.annotation
    if get_origin(kind) in (Union, types.UnionType):
        kind = get_args(kind)[0]
    flag, metavar = f"--{name.replace('_', '-')}", None
    if get_origin(kind) is Literal:
        kind, metavar = str, "|".join(get_args(kind))
    if kind is bool and field.default is None:
        flag += f"/--no-{flag[2:]}"
    shown = str(field.default) if isinstance(field.default, str | int | float) and field.default else False
    option = typer.Option(flag, help=field.description, metavar=metavar, show_default=shown, rich_help_panel=panel)
    annotation = Annotated[(str if kind is SecretStr else kind) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
