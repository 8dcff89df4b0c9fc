"""The options of a Python source."""

from typing import Any

from pydantic import Field, field_validator

from batchwire_server.sources.options import PackOptions

TEXT = "$text"  # The key under which a flag's value waits, since its type follows from the function's signature.


class PythonOptions(PackOptions):
    """The options that call user code, and that change the pipeline which it has built."""

    args: dict[str, Any] = Field(
        {},
        description="Fix an argument of the served function.",
        json_schema_extra={"flag": "--arg", "metavar": "NAME=VALUE"},
    )
    params: list[str] = Field(
        [],
        description="Let trainers set this argument of the served function.",
        json_schema_extra={"flag": "--param", "metavar": "NAME"},
    )

    @field_validator("args", mode="before")
    @classmethod
    def _from_flags(cls, value: object) -> object:
        if not isinstance(value, list | tuple):
            return value
        pairs = [str(item).partition("=") for item in value]
        if not all(name and equals for name, equals, _ in pairs):
            raise ValueError("each must be NAME=VALUE")
        return {name: {TEXT: text} for name, _, text in pairs}
