"""A loader's progress: which epoch the next loop takes, and how far the last one came. No I/O."""

from dataclasses import dataclass, replace

from batchwire.wire.settings import Cursor


@dataclass
class Progress:
    """A count of what the training loop has received, never of what was prefetched."""

    base: Cursor  # Where the latest loop began, or the restored cursor.
    step: int = 0
    consumed: int = 0
    used: bool = False  # A loop has begun at `base`, so the next one takes the next epoch.
    named: int | None = None  # By `set_epoch`, for the next loop.

    @property
    def cursor(self) -> Cursor:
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
