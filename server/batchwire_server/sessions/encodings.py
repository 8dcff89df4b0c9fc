"""The encodings of one stream: those that its reader knows, and whether it wants a palette at the moment."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchwire.wire.frames import PALETTE, PALETTE_STANDBY
from batchwire_server.sessions.session import Session

WantsPalette = Callable[[], bool]  # Asked for each job.


def never() -> bool:
    return False


class Encodings(NamedTuple):
    """The result of `negotiate`."""

    names: tuple[str, ...]  # The same whether or not a palette is wanted, so that ranks and jobs can share work.
    palette: WantsPalette


def negotiate(session: Session, asked: Sequence[str]) -> Encodings:
    if PALETTE not in asked and PALETTE_STANDBY not in asked:
        return Encodings(tuple(asked), never)
    session.palette = PALETTE in asked
    return Encodings(tuple(sorted({*asked, PALETTE_STANDBY} - {PALETTE})), lambda: session.palette)
