"""The measured cost of a batch, by which jobs are sized."""

from dataclasses import dataclass

_JOB_SECONDS = 0.02  # Long enough that messages cost little, and short enough that no trainer waits on another's.
_JOB_BYTES = 4 * 2**20
_JOB_BATCHES = 256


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
