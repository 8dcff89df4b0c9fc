"""The memory budget of read-ahead, and the measured cost by which jobs are sized."""

from dataclasses import dataclass

_JOB_SECONDS = 0.02  # Long enough that messages cost little, and short enough that no trainer waits on another's.
_JOB_BYTES = 4 * 2**20
_JOB_BATCHES = 256


@dataclass
class Budget:
    """The account of bytes in batches that are being computed or wait to be sent."""

    total: int
    per_stream: int
    used: int = 0
    streams: int = 0  # That are open.
    cached: int = 0  # The part of `used` that is kept for other jobs to share.

    def allows(self, held: int, more: int) -> bool:
        """Whether a stream that holds some may read further ahead.

        Half of what the cache leaves goes to whoever comes first. Past that a stream gets only its share, so stalled
        trainers cannot take what the others need. The last eighth is left for streams that have yet to begin.
        """
        room, used = self.total - self.cached, self.used - self.cached + more
        return held + more <= (self.per_stream if used <= room / 2 else self.share) and used <= room * 7 / 8

    @property
    def share(self) -> float:
        """The bytes that one stream may read ahead while memory is short."""
        return min(self.per_stream, (self.total - self.cached) / (2 * max(1, self.streams)))


@dataclass
class Cost:
    """The recent cost of one batch. Zero until one has been made."""

    seconds: float = 0.0
    bytes: float = 0.0

    def learn(self, batches: int, seconds: float, size: int) -> None:
        weight = 0.5 if self.bytes else 1.0
        self.seconds += weight * (seconds / batches - self.seconds)
        self.bytes += weight * (size / batches - self.bytes)

    @property
    def quick(self) -> bool:
        """Whether the round trip to a worker is a noticeable part of a job."""
        return 0 < self.seconds < 2 * _JOB_SECONDS

    def batches_per_job(self, share: float) -> int:
        if not self.bytes:
            return 1
        most_bytes = min(_JOB_BYTES, share / 8)
        return max(1, int(min(_JOB_SECONDS / max(self.seconds, 1e-9), most_bytes / self.bytes, _JOB_BATCHES)))
