"""The entries of the memory budget, and what it needs of those who hold memory."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol


class Store(Protocol):
    """Something besides read-ahead that holds memory: shared work, samplers' weights, windows, or lanes' batches."""

    @property
    def bytes(self) -> int: ...

    def shed(self) -> None:
        """Frees what nobody is using."""


class Holder(Protocol):
    """What the budget needs of a stream."""

    def head_bytes(self) -> int: ...

    def start_head(self) -> None: ...

    def is_stalled(self, now: float) -> bool: ...

    def give_back_ahead(self) -> None: ...

    def give_back_head(self) -> None: ...


@dataclass(eq=False)
class Owner:
    """The accounts of one training job."""

    held: int = 0
    streams: int = 0
    need: int = 0  # What its latest result counted for.
    waiting: deque["Account"] = field(default_factory=deque)


@dataclass(eq=False)
class Account:
    """One stream's part of the budget."""

    holder: Holder
    owner: Owner
    held: int = 0
    turn: asyncio.Future[None] | None = None  # Set while its head waits.
    since: float = 0.0


@dataclass(eq=False)
class Charge:
    """The memory of one job: promised to it, or taken by its result."""

    weight: int = 0  # What it counts for.
    made: int | None = None  # Its true bytes, once it is done.
