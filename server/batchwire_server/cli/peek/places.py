"""The printing of where a batch is, and of the steps that hold a sample."""

from batchwire_server.cli.peek.asking import Document
from batchwire_server.cli.terminal import counted, say, table, text

ASSUMED = "this rank's own session was not used, so it is taken to have the settings of another rank's."

_MOST_INDICES = 32
_MOST_STEPS = 32


def listed(indices: list[int], most: int) -> str:
    return " ".join(map(str, indices[:most])) + f" and {len(indices) - most:,} more" * (len(indices) > most)


def a_type(document: Document) -> str:
    return f"{'an' if document['type'][:1].lower() in 'aeio' else 'a'} {document['type']}"


def place_of(batch: Document) -> str:
    return f"epoch {batch['epoch']}, step {batch['step']}" + (
        "" if batch["steps"] is None else f" of {batch['steps']:,}"
    )


def print_batch(batch: Document) -> None:
    rank = f", rank {batch['rank']} of {ranks:,}" if (ranks := batch.get("world_size", 1)) > 1 else ""
    contents = f"{a_type(batch)} of {counted(len(batch['indices']), 'sample')}"
    say(text(batch["dataset"], "bold"), f"  {place_of(batch)}{rank}: {contents}")
    if batch.get("assumed"):
        say(text(f"assumed: {ASSUMED}", "yellow"))
    for name, found in (
        ("draws" if batch.get("streamed") else "indices", batch["indices"]),
        ("skipped", batch["skipped"]),
    ):
        if found:
            say(text(f"{name}  ", "dim"), listed(found, _MOST_INDICES))


def print_steps(found: Document, epoch: int) -> None:
    steps, is_cut = found["steps"], "next_draw" in found
    part = f", from step {found['first_step']} on" if "first_step" in found else ""
    part += f", before draw {found['next_draw']:,} of {found['draws']:,}" if is_cut else ""
    say(text(f"In epoch {epoch}{part}: {counted(len(steps), 'place') if steps else 'in no batch'}", "bold"))
    if steps:
        rows = [[one["step"], one["rank"], one["row"], "unchecked" * one.get("unchecked", False)] for one in steps]
        table([">step", ">rank", ">row", ""], rows[:_MOST_STEPS])
    notes = [
        len(steps) > _MOST_STEPS and f"And {len(steps) - _MOST_STEPS:,} more, which --json lists.",
        any(one.get("unchecked") for one in steps)
        and "An unchecked row is the planned one. Samples that its batch skips move it up.",
        *(f"Skipped as bad in step {one['step']} on rank {one['rank']}." for one in found.get("skipped", [])),
        "dropped" in found and f"drop_last leaves out {counted(found['dropped'], 'draw')} of it.",
        "first_step" in found and "Earlier steps had other settings, before a resume, and were not searched.",
        "assumed" in found and "All ranks are taken to have this session's settings.",
        is_cut and f"The search stopped there. To go on, add --from-draw {found['next_draw']}.",
    ]
    for note in filter(None, notes):
        say(text(note, "yellow"))
