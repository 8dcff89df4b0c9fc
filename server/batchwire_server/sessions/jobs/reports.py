"""What a trainer reports. Unknown keys are ignored, so a later client may say more."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field
from pydantic.dataclasses import dataclass

from batchwire.wire.params import MAX_PARAMS_BYTES
from batchwire.wire.settings import MAX_COUNT, MAX_WORLD_SIZE

_Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
_Seconds = Annotated[float, Field(ge=0, le=1e12)]
_Name = Annotated[str, Field(max_length=256)]
_Params = Annotated[str, Field(max_length=2 * MAX_PARAMS_BYTES)]


class SkipReport(BaseModel):
    """The samples that were left out of one batch, which the loop has taken."""

    number: _Count = Field(description="Counts such batches from 1, so that one which is sent again counts once.")
    epoch: _Count
    step: _Count
    indices: list[_Count] = Field(max_length=1000)
    params: _Params = ""
    code: _Name = ""
    seed: int | None = None
    sampler: str | None = None


@dataclass(slots=True, kw_only=True)  # A model is five times the size, and every session has one.
class LoaderReport:
    """One loader on one rank. Counts and times run from its first loop."""

    name: _Name = Field(description="The job's.")
    launch: _Name = Field(
        default="", description="What the job's processes have in common. Empty for a job of one process."
    )
    process: _Name = Field(description="A name that no other process has.")
    member: _Count = Field(default=0, description="The process's number in its launch.")
    host: _Name = ""
    session: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    dataset: str = Field(max_length=4096)
    number: _Count = Field(default=0, description="Of the process's loaders with this dataset, rank and world size.")
    rank: int = Field(default=0, ge=0, lt=MAX_WORLD_SIZE)
    world_size: int = Field(default=1, ge=1, le=MAX_WORLD_SIZE)
    params: _Params = ""
    code: _Name = ""
    state: Literal["training", "finished", "stopped", "failed"] = Field(
        default="training", description="`stopped` is an end before the last batch of a loop."
    )
    error: str = Field(default="", max_length=16_000, description="Why it failed.")
    looping: bool = Field(default=True, description="A loop has begun, and has batches left.")
    epoch: _Count = 0
    step: _Count = Field(default=0, description="Steps taken in that epoch.")
    steps: _Count | None = None
    clock: _Seconds = 0
    age: _Seconds = Field(default=1e12, description="Of the process, in seconds.")
    since_batch: _Seconds = Field(default=0, description="Seconds since the loop took its latest batch.")
    seconds: _Seconds = Field(default=0, description="Inside loops.")
    waited: _Seconds = Field(default=0, description="Of those, inside the loader.")
    batches: _Count = 0
    samples: _Count = 0
    bytes: _Count = 0
    skipped: _Count = 0
    skips: list[SkipReport] = Field(default_factory=list, max_length=1000)
