"""What every benchmark is given, and what it returns."""

import operator
import os
import statistics
from dataclasses import dataclass, field

CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

_RELATIONS = {"at least": operator.ge, "at most": operator.le}


class Skipped(Exception):
    """Something cannot run here. The message says why."""


class Failed(Exception):
    """Something ran, and broke or delivered the wrong data."""


def require(condition, problem):
    if not condition:
        raise Failed(problem)


@dataclass(frozen=True)
class Options:
    rounds: int
    seconds: float  # Of one turn.
    workers: list[int]  # The counts that a sweep tries.
    only: list[str] | None
    quick: bool


@dataclass
class Result:
    """A table for people, with the raw figures behind it and the targets that they are held to."""

    title: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    figures: dict = field(default_factory=dict)
    targets: list[dict] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def target(self, measure, value, relation=None, bound=None, form="{:.2f}x", peer=None):
        """Without a bound, the figure is only reported. A value of `None` was not measured, and is left out.

        `peer` names the fastest of several, which may be another in the next run.
        """
        if value is not None:
            self.targets.append(
                {
                    "measure": measure,
                    "peer": peer,
                    "value": value,
                    "shown": form.format(value),
                    "target": "" if bound is None else f"{relation} {form.format(bound)}",
                    "met": None if bound is None else bool(_RELATIONS[relation](value, bound)),
                }
            )


def ratio(one, other):
    return None if one is None or not other else one / other


def number(value):
    """Three significant digits, and every digit before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 or not value else f"{value:#.3g}"


def spread(values, scale=1):
    """The median, then the lowest and the highest."""
    middle, low, high = (number(scale * pick(values)) for pick in (statistics.median, min, max))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"
