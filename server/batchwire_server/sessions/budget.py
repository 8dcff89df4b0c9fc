"""How much may be computed ahead, and how much one job should hold."""

from dataclasses import dataclass

_JOB_SECONDS = 0.02  # Long enough that messages cost little, and short enough that no trainer waits on another's.
_JOB_BYTES = 4 * 2**20
_JOB_BATCHES = 256


@dataclass
class Budget:
    """Bytes of batches that are being computed or wait to be sent."""

    total: int
    per_stream: int
    used: int = 0
    streams: int = 0  # That are reading ahead.
    cached: int = 0  # The part of `used` that is kept for other jobs to share.

    def allows(self, held: int, more: int) -> bool:
        """Whether a stream that holds some may read further ahead.

        Half of what the cache leaves goes to whoever comes first. The other half is shared out evenly, so stalled
        trainers cannot take what the others need.
        """
        room, used, wanted = self.total - self.cached, self.used - self.cached + more, held + more
        is_fair = used <= room and 2 * wanted * self.streams <= room
        return wanted <= self.per_stream and (used <= room // 2 or is_fair)


@dataclass
class Cost:
    """What one batch has cost lately. Zero until one has been made."""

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

    def batches_per_job(self, per_stream_bytes: int) -> int:
        if not self.bytes:
            return 1
        most_bytes = min(_JOB_BYTES, per_stream_bytes / 4)
        return max(1, int(min(_JOB_SECONDS / max(self.seconds, 1e-9), most_bytes / self.bytes, _JOB_BATCHES)))
