"""The server's settings. Flags, BATCHWIRE_* variables and the [server] table of batchwire.toml follow from them."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, field_validator, model_validator

from batchwire.errors import SettingsError
from batchwire.wire.frames import MAX_BATCH_BYTES

MB = 2**20
PATH_SETTINGS = ("tls_cert", "tls_key", "cache_dir")

Model = TypeVar("Model", bound=BaseModel)


def _default_cache_dir() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "batchwire")


class ServerSettings(BaseModel):
    """The settings of one server."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    host: str = Field("127.0.0.1", description="The address to listen on. Any but loopback needs a token.")
    port: int = Field(8470, ge=0, le=65_535, description="The port to listen on; 0 picks a free one.")
    token: SecretStr | None = Field(
        None, description="The bearer token that clients must send. Default: generated where one is needed."
    )
    no_auth: bool = Field(False, description="Serve any address without a token.")
    allowed_hosts: list[str] = Field(
        [], description="Further names that clients may call this server when it has no token; * for any."
    )
    tls_cert: str | None = Field(None, description="A PEM certificate chain, to serve HTTPS.")
    tls_key: str | None = Field(None, description="The certificate's private key, if in a file of its own.")
    root_path: str = Field("", description="The path prefix that a proxy strips, such as /data.")

    workers: int | None = Field(
        None, ge=1, le=4096, description="The most workers. Default: the CPUs of this process, or of Ray."
    )
    min_workers: int | None = Field(
        None, ge=1, le=4096, description="The fewest that the pool shrinks to. Default: all, or 1 on Ray."
    )
    idle_timeout: float = Field(60, gt=0, description="Seconds without work after which a spare worker ends.")
    ray: str | None = Field(
        None, min_length=1, description="Run the workers on the Ray cluster at this address; local starts one."
    )
    start_method: Literal["fork", "spawn"] | None = Field(
        None,
        description="fork loads the data once and shares it; spawn loads it in each worker. Default: fork on Linux.",
    )
    batch_timeout: float = Field(300, gt=0, description="Seconds after which a worker counts as hung, and is replaced.")
    load_timeout: float | None = Field(
        None,
        gt=0,
        description="Seconds after which a load of the targets, other than the server's first, counts as hung. "
        "Default: judged by its progress, and by the load before.",
    )
    worker_growth_mb: float = Field(
        2048, ge=0, description="The most that a worker's own memory grows before it is replaced; 0 for no limit."
    )
    cache_dir: str = Field(
        default_factory=_default_cache_dir, description="Where converted files are kept. Default: ~/.cache/batchwire."
    )
    cache_mb: float | None = Field(
        None, ge=0, description="The most in the cache; the least recently used goes first. Default: no limit."
    )
    reload: bool = Field(False, description="Load the targets' code again when it changes on disk.")
    max_variants: int = Field(8, ge=1, description="The most sets of parameters that are built at once.")
    variant_timeout: float = Field(600, gt=0, description="Seconds without use after which a variant is dropped.")

    session_timeout: float = Field(
        600, gt=0, le=86_400, description="Seconds after which a silent trainer's session and stream end."
    )
    max_sessions: int = Field(4096, ge=1, description="The most sessions, and the most streams, at once.")
    max_lanes: int = Field(256, ge=1, description="The most processes that run iterable datasets at once.")
    read_ahead_mb: float = Field(512, gt=0, description="The most that is computed ahead for one stream.")
    memory_mb: float = Field(4096, gt=0, description="The most that is buffered for all trainers together.")
    share_mb: float = Field(0, ge=0, description="The part of memory_mb that keeps batches for identical jobs.")
    max_batch_mb: float = Field(1024, gt=0, le=MAX_BATCH_BYTES / MB, description="The largest batch.")
    max_batch_size: int = Field(1_000_000, ge=1, description="The largest batch_size.")
    max_request_mb: float = Field(256, gt=0, description="The largest request, sampler weights included.")
    max_draws: int = Field(
        100_000_000, ge=1, description="The most draws in an epoch whose order must be held in memory."
    )
    plan_mb: float = Field(4096, gt=0, description="The most that orders, lengths and labels take, beside memory_mb.")

    log_format: Literal["plain", "json"] = Field("plain", description="Text, or one JSON object a line.")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="The least logged.")

    @property
    def forks(self) -> bool:
        """Whether local workers fork from a template that has loaded the targets."""
        return self.start_method == "fork" or (self.start_method is None and sys.platform == "linux")

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        items = [value] if isinstance(value, str) else value
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return [name.strip() for item in items for name in item.split(",")]
        return value

    @field_validator("token")
    @classmethod
    def _fits_a_header(cls, value: SecretStr | None) -> SecretStr | None:
        if value is None:
            return None
        text = value.get_secret_value().strip()
        if not text or not text.isascii() or not text.isprintable():
            raise ValueError("must be printable ASCII, and not empty")
        return SecretStr(text)

    @field_validator("root_path")
    @classmethod
    def _one_leading_slash(cls, value: str) -> str:
        return f"/{value.strip('/')}".rstrip("/")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        if self.workers is not None and (self.min_workers or 1) > self.workers:
            raise ValueError("min_workers cannot be more than workers")
        if self.share_mb > self.memory_mb / 2:
            raise ValueError(f"share_mb can be at most half of memory_mb, which is {self.memory_mb:g}")
        if self.no_auth and self.token is not None:
            raise ValueError("no_auth and a token (is BATCHWIRE_TOKEN set?) exclude each other")
        return self


def from_environment(environment: Mapping[str, str]) -> dict[str, str]:
    values = {name: environment.get(f"BATCHWIRE_{name.upper()}", "") for name in ServerSettings.model_fields}
    # Kubernetes sets BATCHWIRE_PORT=tcp://... in every pod beside a service named batchwire.
    return {name: value for name, value in values.items() if value and not value.startswith("tcp://")}


def validated(model: type[Model], values: Mapping[str, Any], where: str) -> Model:
    """The message names each bad setting, but never its value, which may be a secret."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = [
            ": ".join([*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")])
            if problem["type"] != "extra_forbidden"
            else f"{problem['loc'][0]} is not one of {', '.join(model.model_fields)}"
            for problem in error.errors()
        ]
        raise SettingsError(f"In {where}, {'; '.join(problems)}.") from None
