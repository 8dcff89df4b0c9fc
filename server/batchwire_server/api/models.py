"""The shapes of requests and answers. The sampling fields come from the dataclass that the client uses too."""

import dataclasses
import json
import time
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from batchwire.errors import SettingsError
from batchwire.wire import fingerprints
from batchwire.wire.frames import BUNDLES, ENCODINGS, PALETTE, PALETTE_STANDBY, RAGGED
from batchwire.wire.params import Variant, from_text, to_text
from batchwire.wire.settings import MAX_COUNT, Cursor, SamplerSpec, Sampling
from batchwire_server.api.bodies import restored
from batchwire_server.config.sampling import sampling_model
from batchwire_server.ipc.jobs import Description, Preview
from batchwire_server.sampling.streams.facts import MixFacts
from batchwire_server.sessions.session import Session

Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]


class _Strict(BaseModel):
    """A request that refuses unknown keys. Clients read that refusal as a server too old for them."""

    model_config = ConfigDict(extra="forbid")

    def sampling(self) -> Sampling:
        return Sampling(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Sampling)})


class VariantQuery(BaseModel):
    """The choice of a variant, in a URL."""

    params: str = Field("", description="Arguments for the served function, as a JSON object.")
    code: str = Field("", max_length=64, description="A version of the code, under --reload. Default: the newest.")

    def variant(self) -> Variant:
        return Variant(to_text(from_text(self.params)), self.code)


class VariantBody(_Strict):
    """The choice of a variant, in a request's body."""

    params: dict[str, Any] = Field({}, description="Arguments for the served function.")
    code: str = Field("", max_length=64, description="A version of the code, under --reload. Default: the newest.")

    def variant(self) -> Variant:
        return Variant(to_text(self.params), self.code)


class StreamOptions(_Strict):
    """The range and the format of a stream."""

    start: Count | None = Field(None, description="The first step to send. Default: the cursor's, or 0.")
    stop: Count | None = Field(None, description="The step to stop before. Default: the end of the epoch.")
    encodings: list[str] = Field([], max_length=16, description="Compact encodings that the client can read.")
    heartbeat: float = Field(5, ge=0.05, le=3600, description="The most seconds between frames while the server works.")

    def known_encodings(self) -> list[str]:
        named = {name for names in self.encodings for name in names.split(",")}
        return sorted(named & {*ENCODINGS, BUNDLES, RAGGED, PALETTE, PALETTE_STANDBY})


class SessionRequest(sampling_model("SamplingBody", _Strict), StreamOptions, VariantBody):  # type: ignore[misc]
    """A request that opens a session, and perhaps its stream."""

    dataset: str
    id: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9_-]{1,64}$",
        description="Opens or renews the session of this name. A stream opened without one is not listed.",
    )
    cursor: Cursor = Field(Cursor(), description="Where the stream begins, and what the data must match.")
    strict: bool = Field(True, description="Off, the cursor is adapted to data, code and weights that have changed.")

    @field_validator("sampler")
    @classmethod
    def _with_its_numbers(cls, sampler: object) -> object:
        return restored(sampler) if isinstance(sampler, SamplerSpec) else sampler


class PreviewQuery(_Strict, VariantQuery):
    """The options of a JSON preview."""

    limit: int = Field(4096, ge=1, le=2**22, description="The most values shown of each field, in JSON.")
    rich: bool = Field(False, description="Adds decoded tokens and thumbnails, in JSON.")
    first_row: Count = Field(0, description="The first sample whose pictures and own fields are shown.")
    only_row: Count | None = Field(None, description="Shows those of this sample alone, with larger pictures.")
    first_field: Count = Field(0, description="Passes over this many fields: an earlier answer's `next_field`.")
    field: str | None = Field(None, description="Shows only the field with this path.")
    window: str | None = Field(
        None,
        pattern=r"^[0-9]{0,18}:[0-9]{0,18}(,[0-9]{0,18}:[0-9]{0,18}){0,63}$",
        description="The part of `field` that is shown, as slices of its first dimensions, such as `25:26,0:40`.",
    )
    skip_nonfinite: Count = Field(0, description="The NaNs, and the infinities, whose places are not listed.")

    def preview(self) -> Preview:
        if self.window is not None and self.field is None:
            raise SettingsError("window is a part of one field. Name it with field.")
        slices = [part.split(":") for part in self.window.split(",")] if self.window else []
        window = tuple((int(start or 0), int(stop) if stop else None) for start, stop in slices)
        same = {one.name: getattr(self, one.name) for one in dataclasses.fields(Preview) if one.name != "window"}
        return Preview(**same, window=window)


class EpochChoice(BaseModel):
    """The choice of an epoch, perhaps of a session's."""

    epoch: Count | None = Field(None, description="Default: the session's, or 0.")
    session: str | None = Field(None, description="Takes this session's variant and settings. Only `rank` may differ.")


class SettingsQuery(EpochChoice, sampling_model("SamplingQuery", _Strict, sampler_by_name=True), VariantQuery):  # type: ignore[misc]
    """The settings that choose an epoch's batches."""


class BatchQuery(SettingsQuery, PreviewQuery):
    """The settings that choose one batch, and the options of its preview."""


class FieldOutline(BaseModel):
    """The type and the shape of one field."""

    dtype: str
    shape: list[int]


class DatasetDefaults(BaseModel):
    """The settings that a trainer gets unless it asks for others."""

    batch_size: int | None
    shuffle: bool
    drop_last: bool
    seed: int
    sampler: str | None
    unset: list[str] = Field(description="Which of batch_size, shuffle and seed the served code did not choose.")


class DatasetInfo(BaseModel):
    """A served dataset."""

    name: str
    size: int | None = Field(description="Null where the dataset is streamed.")
    fingerprint: str
    fields: dict[str, FieldOutline] = Field(description="Of a batch that holds one sample.")
    defaults: DatasetDefaults
    samplers: list[str] = Field(description="The names that `sampler` takes.")
    label_names: list[str] | None
    on_error: str
    attributes: list[str] = Field(description="The names of the dataset's attributes that trainers can read.")
    mix_weights: list[float] | None = Field(description="The weight of each part, where the dataset is a mix.")
    streamed: bool = Field(description="Its samples have no index, and an epoch's length shows only at its end.")
    endless: bool = Field(description="It is a mix with a streamed part, whose epoch has no end.")
    code: str = Field("", description="The version of the code that gave this, on a server that reloads.")

    @classmethod
    def of(cls, dataset: Description, code: str = "") -> Self:
        served = dataset.defaults
        return cls(
            name=dataset.name,
            size=None if dataset.stream else served.size,
            fingerprint=fingerprints.join(dataset.fingerprint, dataset.content),
            fields={printable(path): FieldOutline(**field) for path, field in dataset.fields.items()},
            defaults=DatasetDefaults.model_validate(vars(served) | {"sampler": served.sampler and served.sampler.name}),
            samplers=list(served.samplers),
            label_names=None if dataset.label_names is None else list(map(printable, dataset.label_names)),
            on_error=dataset.on_error,
            attributes=list(dataset.attributes),
            mix_weights=None if served.mix is None else list(served.mix[1]),
            streamed=dataset.stream is not None,
            endless=isinstance(dataset.stream, MixFacts),
            code=code,
        )


class Attribute(BaseModel):
    """An exposed attribute of a dataset."""

    frame: str = Field(description="Base64 of a `batch` frame whose batch is the attribute's value.")


class SessionError(BaseModel):
    """An error that ended one of a session's streams."""

    time: float
    message: str


class SkippedSample(BaseModel):
    """A bad sample that was left out of its batch."""

    index: int = Field(description="-1 for what a stream left out before it was drawn.")
    reason: str


class SessionInfo(BaseModel):
    """A session's settings, progress and counters."""

    id: str
    dataset: str
    client: str
    settings: dict[str, Any]
    params: dict[str, Any] = Field(description="Those that decide its batches.")
    params_text: str = Field(description="The same as text, for `params` in a URL. It keeps 1.0 apart from 1.")
    code: str = Field(description="The version of the code that it reads, under --reload.")
    created: float = Field(description="Unix time.")
    idle_seconds: float
    epoch: int
    step: int = Field(description="Steps sent. The training loop is behind by what it has prefetched.")
    steps: int | None
    waiting_for: Literal["workers", "trainer"] | None = Field(description="None with no stream open.")
    palette: bool = Field(description="Whether its trainer wants that encoding.")
    unfit: int = Field(description="Batches whose floats did not fit a palette.")
    levers: list[str] = Field(description="The options that would make its dataset cheaper, and are not in use.")
    totals: dict[str, int | float]
    rates: dict[str, float] = Field(description="Each total's growth per second, over the last 5 to 10 seconds.")
    errors: list[SessionError]
    skipped: list[SkippedSample]

    @classmethod
    def of(cls, session: Session) -> Self:
        settings = session.settings
        return cls(
            id=session.id,
            dataset=session.dataset.name,
            client=session.client,
            settings={
                **dataclasses.asdict(settings.cut),
                "sampler": settings.sampler.name,
                "seed": settings.seed,
                "rank": settings.rank,
                "even_batches": settings.even_batches,
            },
            params=printable_params(session.variant.params),
            params_text=session.variant.params,
            code=session.variant.code,
            created=session.created,
            idle_seconds=0 if session.streams else time.monotonic() - session.last_used,
            epoch=session.cursor.epoch,
            step=session.step,
            steps=session.steps,
            waiting_for=session.waiting_for,
            palette=session.palette,
            unfit=session.unfit,
            levers=list(session.dataset.levers),
            rates=session.recent_rates(),
            totals=vars(session.totals),
            errors=[SessionError(time=when, message=printable(message)) for when, message in session.errors],
            skipped=[SkippedSample(index=index, reason=printable(reason)) for index, reason in session.skipped],
        )


def printable_params(text: str) -> dict[str, Any]:
    """With ? for each lone surrogate, so that one trainer's file name cannot break a listing."""
    return from_text(json.dumps(from_text(text), ensure_ascii=False).encode(errors="replace").decode())


def printable(text: str) -> str:
    """Python text may hold lone surrogates, such as undecodable file names, and UTF-8 may not."""
    return text.encode(errors="backslashreplace").decode()
