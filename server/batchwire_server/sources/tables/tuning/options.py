"""The options of a table for fine-tuning."""

import json
from datetime import date
from typing import Any

from pydantic import Field, field_validator

from batchwire_server.sources.options import PackOptions


class TuningOptions(PackOptions):
    """The options by which a language model learns from a table's rows."""

    messages: str | None = Field(None, description="A column of conversations. The assistant's turns are learnt.")
    prompt: list[str] = Field(
        [], description="A column of prompts: texts or conversations. Repeat it to join texts with a blank line."
    )
    completion: str | None = Field(None, description="The column of what is learnt after each prompt.")
    chosen: str | None = Field(None, description="The column of preferred answers, for DPO.")
    rejected: str | None = Field(None, description="The column of the other answers, for DPO.")
    system: str | None = Field(None, description="A column of system prompts, or ''. Default: one named like it.")
    tools: str | None = Field(None, description="A column of tools' JSON schemas, or ''. Default: one named like it.")
    chat: bool | None = Field(
        None,
        description="Make texts the user's and the assistant's turns. Default: with --chat-template or --system.",
    )
    chat_template: str | None = Field(
        None, description="A Jinja file, or another tokenizer whose template to use. Default: the tokenizer's."
    )
    template_args: dict[str, Any] = Field(
        {},
        description="A variable of the chat template, such as enable_thinking=false.",
        json_schema_extra={"flag": "--template-arg", "metavar": "NAME=VALUE"},
    )
    template_date: str | None = Field(
        None, description="The day that a chat template prints as today. Default: 2024-07-26."
    )
    causal: bool | None = Field(None, description="Serve each text's own tokens as its labels, with no packing.")
    end_token: str | None = Field(None, description="The token that ends a text. Default: the tokenizer's.")

    @property
    def tuning_columns(self) -> list[str]:
        """Those that are named. With any, the table is served for fine-tuning."""
        named = [self.messages, *self.prompt, self.completion, self.chosen, self.rejected, self.system, self.tools]
        return [name for name in named if name]

    @property
    def own_labels_flag(self) -> str | None:
        """The option by which a text's tokens are its labels."""
        return "--pack" if self.pack else "--causal" if self.causal else None

    @field_validator("messages", "completion", "chosen", "rejected", "system", "tools", "template_date", mode="before")
    @classmethod
    def _spelt(cls, value: object) -> object:
        """TOML has numbers for a column's position, and dates."""
        return str(value) if type(value) in (int, date) else value

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_or_more(cls, value: object) -> object:
        values = [] if value is None else [value] if isinstance(value, str | int) else value
        return list(map(cls._spelt, values)) if isinstance(values, list | tuple) else values

    @field_validator("template_date")
    @classmethod
    def _a_day(cls, value: str | None) -> str | None:
        try:
            return value and date.fromisoformat(value).isoformat()
        except ValueError:
            raise ValueError("must be a day such as 2025-01-31") from None

    @field_validator("template_args", mode="before")
    @classmethod
    def _variables(cls, value: object) -> object:
        if not isinstance(value, list | tuple):
            return value
        pairs = [str(item).partition("=") for item in value]
        if not all(name and equals for name, equals, _ in pairs):
            raise ValueError("each must be NAME=VALUE")
        return {name: _typed(text) for name, _, text in pairs}


def _typed(text: str) -> Any:
    """`False` as Python spells it counts too, since as a string it would be true."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
