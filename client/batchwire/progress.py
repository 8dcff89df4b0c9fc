"""Which epoch the next loop takes, and how far the last one came. No I/O."""

from dataclasses import dataclass, replace

from batchwire.wire.settings import Cursor


@dataclass
class Progress:
    """It counts what the training loop has received, never what was prefetched."""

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

    def begin(self, cursor: Cursor) -> None:
        self.base, self.step, self.consumed = cursor, cursor.step, cursor.consumed
        self.used, self.named = True, None

    def restore(self, cursor: Cursor) -> None:
        self.base, self.step, self.consumed = cursor, cursor.step, cursor.consumed
        self.used, self.named = False, self.named if self.named == cursor.epoch else None
