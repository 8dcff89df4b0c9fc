"""The two parts of a dataset's fingerprint, and their comparison.

The first part is all that the first release had. It is compared for equality, so it alone travels in a cursor. The
second, the content, comes in the `start` frame, and a state holds the two joined. It has three digests: of the samples
with floats rounded coarsely, of the exact floats in sorted order, and of the exact floats where they are. Another
processor may change the last two, but only moving values about changes the third alone.
"""

import re

_JOINED = re.compile(r"(\d+-[0-9a-f]{16})\+([0-9a-f]{16}\.[0-9a-f]{8}\.[0-9a-f]{8})")


def join(fingerprint: str, content: str) -> str:
    return joined if _JOINED.fullmatch(joined := f"{fingerprint}+{content}") else fingerprint


def split(joined: str | None) -> tuple[str | None, str]:
    found = _JOINED.fullmatch(joined) if isinstance(joined, str) else None
    return (found[1], found[2]) if found else (joined, "")


def differ(one: str, other: str) -> bool:
    """Whether two contents are of other data. An empty one says nothing."""
    (coarse, *exact), (other_coarse, *other_exact) = one.split("."), other.split(".")
    return bool(one and other) and (coarse != other_coarse or (exact[:1] == other_exact[:1] and exact != other_exact))
