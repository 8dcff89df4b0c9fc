"""A trainer's sampling settings as a pydantic model, from which request bodies, queries and flags follow."""

import dataclasses
from typing import Any, get_type_hints

from pydantic import BaseModel, Field, create_model

from batchwire.wire.settings import Sampling


def sampling_model(name: str, base: type[BaseModel] = BaseModel, *, sampler_by_name: bool = False) -> Any:
    hints = get_type_hints(Sampling)
    fields: dict[str, Any] = {
        field.name: (hints[field.name], Field(field.default, **field.metadata))
        for field in dataclasses.fields(Sampling)
    }
    if sampler_by_name:
        fields["sampler"] = str | None, Field(None, description='"balanced", or one of the served names.')
    return create_model(name, __base__=base, **fields)
