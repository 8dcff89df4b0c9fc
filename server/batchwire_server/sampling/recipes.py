"""The settings of an order that reads its sources in laps, and the text that names them in checkpoints."""

import json
import math
import re
from dataclasses import dataclass
from itertools import pairwise

from batchwire.wire.settings import MAX_COUNT
from batchwire_server.sampling.streams.facts import Schedule

_MIX = re.compile(
    r"mix\(sizes=(\[[\d, ]+\]), weights=(\[[\d, .e+-]+\]), epoch_size=(\d+), shuffle=(True|False)"
    r"(?:, schedule=(\[[\[\]\d, .e+-]+\]), names=(\[.*\]))?\)"
)
_PLAIN = re.compile(r"sequential\(size=(\d+)\)|random\(size=(\d+), num_samples=\2, replacement=False\)")


@dataclass(frozen=True)
class Recipe:
    """A mix, or a plain pass over one dataset."""

    sizes: tuple[int, ...]
    schedule: Schedule
    epoch_size: int
    shuffle: bool
    names: tuple[str, ...] = ()  # Where they are known.
    is_mix: bool = True

    @property
    def text(self) -> str:
        """Of a mix. Checkpoints store it and compare it, so its form cannot change."""
        (_, weights), *later = self.schedule
        text = f"sizes={list(self.sizes)}, weights={list(weights)}, epoch_size={self.epoch_size}"
        more = f", schedule={json.dumps(later)}, names={json.dumps(self.names)}" if later else ""
        return f"mix({text}, shuffle={self.shuffle}{more})"


def read_recipe(text: str) -> Recipe | None:
    """From a sampler's name, or `None` where that is of another kind of order."""
    try:
        if plain := _PLAIN.fullmatch(text):
            size = int(plain[1] or plain[2])
            recipe = Recipe((size,), ((0, (1.0,)),), size, plain[1] is None, is_mix=False)
        elif mix := _MIX.fullmatch(text):
            sizes, weights, later, names = (json.loads(mix[number] or "[]") for number in (1, 2, 5, 6))
            schedule = tuple((int(draw), tuple(map(float, shares))) for draw, shares in [(0, weights), *later])
            recipe = Recipe(tuple(sizes), schedule, int(mix[3]), mix[4] == "True", tuple(map(str, names)))
        else:
            return None
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    is_sound = 0 < recipe.epoch_size <= MAX_COUNT and len(recipe.names) in (0, len(recipe.sizes))
    return recipe if is_sound and can_draw(recipe.schedule, recipe.sizes) else None


def can_draw(schedule: Schedule, sizes: tuple[int, ...]) -> bool:
    """Whether a schedule from a trainer's state makes sense for sources of these sizes."""
    draws = [-1, *(draw for draw, _ in schedule), MAX_COUNT + 1]
    if not schedule or any(one >= other for one, other in pairwise(draws)) or max(sizes, default=0) > MAX_COUNT:
        return False
    return all(
        len(weights) == len(sizes)
        and any(weights)
        and all(0 <= weight < math.inf and (size or not weight) for weight, size in zip(weights, sizes, strict=True))
        for _, weights in schedule
    )
