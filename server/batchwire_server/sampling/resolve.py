"""A trainer's settings laid over the served defaults."""

from dataclasses import dataclass, field

from batchwire.errors import SettingsError, StateError
from batchwire.wire.settings import Batching, Cursor, SamplerSpec, Sampling
from batchwire_server.sampling.samplers import Sampler, checked_sampler, mix_sampler, plain_sampler
from batchwire_server.sampling.streams.facts import Schedule


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """A served dataset's size, default settings and samplers, as data."""

    size: int
    batch_size: int | None = 1  # None with a batch sampler.
    unbatched: bool = False  # A DataLoader with batch_size=None.
    drop_last: bool = False
    shuffle: bool = False
    seed: int = 0
    unset: tuple[str, ...] = ()  # Which of batch_size, shuffle and seed the served code did not choose.
    sampler: Sampler | None = None  # None where the order is a plain pass over the dataset.
    samplers: dict[str, Sampler] = field(default_factory=dict)
    mix: tuple[tuple[int, ...], tuple[float, ...], int] | None = None  # Part sizes, weights, draws per epoch.
    mix_names: tuple[str, ...] = ()
    mix_changes: Schedule = ()  # The weights from later draws on.
    packed: tuple[bool, ...] = ()  # For each part, or for the dataset: its samples are rows, which more data moves.


@dataclass(frozen=True, kw_only=True)
class Resolved:
    """A trainer's settings with every default filled in."""

    sampler: Sampler
    seed: int
    cut: Batching
    rank: int = 0
    even_batches: bool = True


def resolve(asked: Sampling, served: Defaults, dataset: str = "") -> Resolved:
    if asked.sampler == "balanced" and served.mix is not None:
        named = f" {dataset!r}" if dataset else ""
        raise SettingsError(
            f'sampler="balanced" would draw by class from all parts of the mix{named}, and '
            f"ignore its weights, {list(served.mix[1])}. Leave sampler out, or serve a part by itself and balance that."
        )
    sampler = _choose_sampler(asked, served)
    batch_size = asked.batch_size
    if sampler.batched or served.unbatched:
        owner = "a batch sampler makes the batches" if sampler.batched else "it is served with batch_size=None"
        for name in ("batch_size", "max_tokens", "bucket"):
            if getattr(asked, name):
                raise SettingsError(f"{name} cannot be set for this dataset: {owner}.")
        batch_size = None if sampler.batched else 1
    elif batch_size is None and asked.max_tokens is None:
        batch_size = served.batch_size or 1
    cut = Batching(
        batch_size=batch_size,
        max_tokens=asked.max_tokens,
        bucket=asked.bucket,
        drop_last=(served.drop_last and not sampler.batched) if asked.drop_last is None else asked.drop_last,
        world_size=asked.world_size,
    )
    seed = served.seed if asked.seed is None else asked.seed
    return Resolved(sampler=sampler, seed=seed, cut=cut, rank=asked.rank, even_batches=asked.even_batches)


def _choose_sampler(asked: Sampling, served: Defaults) -> Sampler:
    if isinstance(asked.sampler, SamplerSpec):
        return checked_sampler(asked.sampler, served.size)
    if asked.sampler is not None:
        if asked.sampler in served.samplers:
            return served.samplers[asked.sampler]
        if asked.sampler == "balanced":
            raise SettingsError('sampler="balanced" needs class labels: serve Pipeline(..., labels=...) or --label.')
        known = ", ".join(served.samplers) or "none"
        raise SettingsError(f"This dataset has no sampler named {asked.sampler!r}. Its samplers: {known}.")
    if served.sampler is not None:
        # Shuffling everything instead would, for one, mix a held-out split into training.
        if asked.shuffle:
            raise SettingsError(f"shuffle=True and the served sampler, {served.sampler.name}, exclude each other.")
        return served.sampler
    shuffle = served.shuffle if asked.shuffle is None else asked.shuffle
    if served.mix is None:
        return plain_sampler(served.size, shuffle)
    return mix_sampler(*served.mix, shuffle, served.mix_changes, served.mix_names)


def check_cursor(cursor: Cursor, **served: object) -> None:
    """Refuses a cursor whose fields, where it has them, differ from what is served."""
    differing = [
        f"  {name}: the loader's state has {saved}, and now it is {now}"
        for name, now in served.items()
        if (saved := getattr(cursor, name)) is not None and saved != now
    ]
    if differing:
        hint = (
            "\nThe order changes with the samples' lengths or labels, and when a sampler does not repeat itself "
            "for the same seed and epoch."
        )
        raise StateError(
            f"Epoch {cursor.epoch} cannot go on, as samples would be missed or repeated:\n"
            + "\n".join(differing)
            + (hint if "order" in served else "")
            + f"\nTo go on from the next epoch, call set_epoch({cursor.epoch + 1}) on a new loader and load no state."
        )
