"""The ranks that have read a pass which cannot be replayed. The record outlives the pass's hub."""

from dataclasses import dataclass, field

_NEAR_STEPS = 4, 64  # Ranks that read together differ by what they prefetch, which is more later in a pass.


@dataclass
class Readers:
    """How far each rank of one world size has come in the latest pass of one spec."""

    hub: object = None  # The `token` of that pass's hub.
    encodings: tuple[str, ...] = ()  # Of its batches.
    steps: dict[int, int] = field(default_factory=dict)  # By rank.
    began: set[int] = field(default_factory=set)  # The ranks that have asked for the start, since one last did again.

    def is_late(self, rank: int, is_start: bool, oldest: int) -> bool:
        """Whether others have gone on without it, so that it would be alone in another pass.

        `oldest` is the first step that the hub still holds.
        """
        if rank not in self.steps or (is_start and self.began and rank not in self.began):
            return bool(self.steps)
        (least, most), furthest = _NEAR_STEPS, max(self.steps.values())
        return self.steps[rank] < oldest or furthest - self.steps[rank] > max(least, min(most, furthest // 2))

    def join(self, hub: object, encodings: tuple[str, ...], rank: int, is_start: bool) -> None:
        if hub is not self.hub:
            self.hub, self.encodings, self.steps, self.began = hub, encodings, {}, set()
        self.steps.setdefault(rank, 0)
        if is_start:
            self.began = {rank} if rank in self.began else self.began | {rank}

    def reach(self, hub: object, rank: int, step: int) -> None:
        if hub is self.hub:
            self.steps[rank] = max(step, self.steps.get(rank, 0))

    def refuse(self, rank: int) -> None:
        """Its error ends the run, and the next run must be able to begin with any rank."""
        self.steps[rank] = max(self.steps.values(), default=0)
        self.began.add(rank)
