"""One step on all its ranks."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from batchwire.errors import DataError, NotFoundError, StateError
from batchwire_server.cli.peek.asking import Asking, Document
from batchwire_server.cli.peek.places import ASSUMED, listed, place_of
from batchwire_server.cli.terminal import counted, say, table, text

_AT_ONCE = 4  # Requests. Trainers share the workers.
_MOST_INDICES = 12


def ask_ranks(asking: Asking, step: int, **options: Any) -> list[Document]:
    """Each rank's batch, or its `error`. It raises where no rank has a batch."""
    asking = asking.settled()

    def ask(rank: int) -> Document | Exception:
        try:
            return asking.of_rank(rank).batch(step, **options)
        except (DataError, NotFoundError, StateError) as error:
            return error

    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        found = list(threads.map(ask, range(asking.world_size(step))))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    if isinstance(found[0], Exception) and all(isinstance(one, Exception) for one in found):
        raise found[0]
    return [
        {"rank": rank, "error": str(one)} if isinstance(one, Exception) else one | {"rank": rank}
        for rank, one in enumerate(found)
    ]


def print_ranks(ranks: list[Document]) -> None:
    first = next(one for one in ranks if "error" not in one)
    say(text(first["dataset"], "bold"), f"  {place_of(first)}, on {counted(len(ranks), 'rank')}")
    say()
    what = "draws" if first.get("streamed") else "indices"
    table([">rank", ">samples", ">padding", ">NaNs", what, "notes"], map(_row, ranks))
    say()
    if any(one.get("assumed") for one in ranks):
        say(text(f"assumed: {ASSUMED}", "yellow"))
    say(text("Add --rank to print one rank's fields, or its error.", "dim"))


def _row(batch: Document) -> list[object]:
    if "error" in batch:
        return [batch["rank"], "", "", "", "", text(batch["error"].partition("\n")[0][:200], "red")]
    # A released server has no sum, and does not say whether its padding is a guess.
    nans = batch.get("nans", sum(field.get("nans", 0) for field in batch["fields"].values()))
    notes = [
        "assumed" * batch.get("assumed", False),
        f"skipped {listed(batch['skipped'], _MOST_INDICES)}" * bool(batch["skipped"]),
        f"{batch['repeated']:,} repeated" * bool(batch["repeated"]),
    ]
    return [
        batch["rank"],
        f"{len(batch['indices']):,}",
        ""
        if (share := batch["padding_share"]) is None
        else f"{share:.1%}" + " (a guess)" * batch.get("padding_guess", True),
        text(f"{nans:,}", "bold red" if nans else ""),
        listed(batch["indices"], _MOST_INDICES),
        text(", ".join(filter(None, notes)), "yellow"),
    ]
