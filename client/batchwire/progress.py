"""A loader's progress: which epoch the next loop takes, and how far the last one came. No I/O."""

from dataclasses import dataclass, field, replace

from batchwire.errors import StateError
from batchwire.wire.params import Params
from batchwire.wire.settings import Cursor


@dataclass(frozen=True)
class Left:
    """The place at which a loop was left, in a variant that the loader has since moved on from."""

    cursor: Cursor  # With both parts of the fingerprint.
    served: Params
    changed: Params


@dataclass
class Progress:
    """A count of what the training loop has received, never of what was prefetched."""

    base: Cursor  # Where the latest loop began, or the restored cursor.
    step: int = 0
    consumed: int = 0
    used: bool = False  # A loop has begun at `base`, so the next one takes the next epoch.
    named: int | None = None  # By `set_epoch`, for the next loop.
    place: str | None = None  # In a streamed dataset, where it has moved on from `base`.
    last: bool = False  # That place ends the epoch.
    left: Left | None = None  # What states hold, until another epoch is named or begun.

    @property
    def cursor(self) -> Cursor:
        if self.place is not None:
            return self.base.after(self.step - 1, self.consumed, self.place, self.last)
        return replace(self.base, step=self.step, consumed=self.consumed)

    def upcoming(self) -> Cursor:
        """Where a loop that began now would begin."""
        cursor = self.cursor
        if self.named is not None:
            return cursor if self.named == cursor.epoch and not self.used else cursor.at_epoch(self.named)
        return cursor.at_epoch(cursor.epoch + 1) if self.used or cursor.finished else cursor

    def move_to(self, cursor: Cursor, *, used: bool) -> None:
        """As a loop begins there, or else as a state is restored, which keeps a `set_epoch` of its own epoch."""
        self.base, self.step, self.consumed, self.used = cursor, cursor.step, cursor.consumed, used
        self.named = None if used or self.named != cursor.epoch else self.named
        self.place, self.last, self.left = None, False, None


@dataclass(frozen=True)
class Parameters:
    """A loader's parameters: those that it was made with, and the changes of `set_params`."""

    given: Params = field(default_factory=dict)
    changed: Params = field(default_factory=dict)
    pending: Params = field(default_factory=dict)  # For the next loop.
    waits: bool = False  # They were pending in a restored state, so they are for the loop after the restored one.

    @property
    def wanted(self) -> Params:
        return self.given | self.changed | self.pending

    def with_pending(self, changes: Params) -> "Parameters":
        """An attribute of a namespace may go by its own name, as `size` for `args.size`."""
        known, pending = self.wanted, dict(self.pending)
        for name, value in changes.items():
            within = [path for path in known if path.partition(".")[2] == name]
            pending[within[0] if len(within) == 1 and name not in known else name] = value
        return replace(self, pending=pending)

    def applied(self) -> "Parameters":
        return Parameters(self.given, self.changed | self.pending)


@dataclass(frozen=True)
class Spot:
    """A step of a run that is counted in loops of `steps_per_epoch`, and the way to it through the data."""

    loop: int
    step: int  # Of the loop.
    cursor: Cursor
    behind: int = 0  # The steps from the cursor to this one, which are skipped.


@dataclass
class Count:
    """The progress of a loader with `steps_per_epoch`. Loop n always holds the run's steps from n x `steps` on."""

    steps: int
    loop: int = 0
    step: int = 0
    behind: int = 0
    uniform: bool = True  # The run has had the same data and settings throughout, so its start leads to any step.
    used: bool = False
    named: int | None = None
    began: Spot | None = None  # The latest loop, or the restored state.

    def spot(self, cursor: Cursor) -> Spot:
        """Where the run is, given where its data is."""
        return Spot(self.loop, self.step, cursor, self.behind)

    def upcoming(self, cursor: Cursor) -> Spot:
        """Where a loop that began now would begin."""
        if not self.used and (self.named == self.loop or (self.named is None and self.step < self.steps)):
            return self.spot(cursor)
        return self.way_to(self.loop + 1 if self.named is None else self.named, 0, cursor)

    def way_to(self, loop: int, step: int, cursor: Cursor) -> Spot:
        """From the nearest cursor that is not past that step."""
        known = [self.spot(cursor), *filter(None, [self.began])]
        if self.uniform or (loop, step) == (0, 0):
            known.append(Spot(0, 0, cursor.at_epoch(0)))
        for spot in known:
            if (behind := (loop - spot.loop) * self.steps + step - spot.step + spot.behind) >= 0:
                return Spot(loop, step, spot.cursor, behind)
        raise StateError(
            f"The loader is at step {self.step} of epoch {self.loop}, and cannot go back to epoch {loop}: the data, "
            "world size, batch size or steps_per_epoch has changed during this run, so where that epoch began is not "
            "known. Load a state that was saved there, or leave set_epoch out to go on."
        )

    def move_to(self, spot: Spot, *, used: bool) -> None:
        self.loop, self.step, self.behind, self.began, self.used = spot.loop, spot.step, spot.behind, spot, used
        self.named = None if used or self.named != spot.loop else self.named
