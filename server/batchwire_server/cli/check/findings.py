"""What `batchwire check` finds out about one dataset."""

from array import array
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FaultKind = Literal[
    "refused",
    "not tried",
    "no epoch",
    "bad sample",
    "bad batch",
    "collation",
    "not repeatable",
    "differs",
    "order",
    "not compared",
]


class Fault(NamedTuple):
    """One thing that is wrong with a dataset."""

    kind: FaultKind
    place: int  # The sample's index, the batch's step, or a place in the report.
    message: str


@dataclass
class Findings:
    """The results of one dataset's trial."""

    dataset: str
    size: int | None = None  # None where the target was refused, or not called.
    is_streamed: bool = False
    steps: int = 0
    tried: int = 0
    samples: int = 0
    seconds: "array[float]" = field(default_factory=lambda: array("d"))  # Of each batch that worked.
    bytes: int = 0
    remade: int = 0  # Batches made again by a second load.
    repeated: int = 0
    compared: int = 0  # Batches held against the real loader's.
    equal: int = 0
    order: str = ""  # How the epoch agrees with the real loader's.
    faults: set[Fault] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def fault(self, kind: FaultKind, place: int, message: object) -> None:
        self.faults.add(Fault(kind, place, str(message)))
