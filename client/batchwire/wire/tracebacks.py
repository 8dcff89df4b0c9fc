"""The shortening of an error's text, which keeps its traceback however long its message is."""

import re

_FRAMES = re.compile(r'((?:^[ |]{2,16}File ".*\n(?:[ |]{4}.*\n)*)+)', re.MULTILINE)


def abridged(text: str, most: int) -> str:
    """At most `most` characters. Messages lose their middles first, and only then does the whole."""
    if len(text) <= most:
        return text
    parts = _FRAMES.split(text)
    room = max(most // 2, most - sum(map(len, parts[1::2]))) // len(parts[::2])
    parts[::2] = [_ends(message, max(room, 200)) for message in parts[::2]]
    return _ends("".join(parts), most)


def _ends(text: str, most: int) -> str:
    gap = " [...] "
    half = (most - len(gap)) // 2
    return text if len(text) <= most else f"{text[:half]}{gap}{text[-half:]}"
