r"""Quotes that are written as `\"`, as Spark, MySQL and R do.

The csv module's own `escapechar` would also drop the backslashes of `C:\new`. So each escape is swapped for a stand-in
while a line is parsed.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

# Halves of surrogate pairs, which no decoded text holds.
_STAND_INS = {'\\"': "\ud800", "\\\\": "\ud801", "\\,": "\ud802"}
_MEANINGS = {ord(stand_in): escape[1] for escape, stand_in in _STAND_INS.items()}
_ESCAPE = re.compile(r'\\["\\,]')


@dataclass(frozen=True)
class Escapes:
    r"""A file's escapes. `\\` and `\,` are among them only if it has no backslash that stands for itself."""

    escapes_backslashes: bool

    def hide(self, line: str) -> str:
        if not self.escapes_backslashes:
            return line.replace('\\"', _STAND_INS['\\"'])
        return _ESCAPE.sub(lambda found: _STAND_INS[found[0]], line)


def restored(cells: list[str]) -> list[str]:
    return [cell if cell.isascii() else cell.translate(_MEANINGS) for cell in cells]


def escapes_in(lines: Iterable[str]) -> Escapes:
    return Escapes(not any("\\" in _ESCAPE.sub("", line) for line in lines if "\\" in line))
