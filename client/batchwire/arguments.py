"""The checks and conversions of a loader's arguments."""

import numbers
from typing import Any

from batchwire.errors import SettingsError
from batchwire.wire.samplers import indices_spec, sampler_spec
from batchwire.wire.settings import SamplerSpec


def integer(value: Any) -> Any:
    """NumPy's integers are welcome, but cannot travel as they are."""
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


def check_seconds(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, int | float) or not low <= value <= high:
        raise SettingsError(f"{name} must be a number of seconds from {low:g} to {high:g}, not {value!r}.")


def as_data(sampler: Any) -> SamplerSpec | str | None:
    if sampler is None or isinstance(sampler, str):
        return sampler
    if (spec := sampler_spec(sampler) or indices_spec(sampler)) is None:
        raise SettingsError(
            f"A {type(sampler).__name__} cannot be sent, since no code crosses the network. Serve it with "
            'Pipeline(..., samplers={"mine": sampler}) and pass sampler="mine". Ranks need no DistributedSampler.'
        )
    return spec
