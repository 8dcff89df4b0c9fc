"""The random generators that a pipeline's own code holds, found and seeded with no help from it."""

import hashlib
import pickle
import random
import struct
from collections.abc import Collection, Mapping
from itertools import repeat
from operator import is_not
from typing import Any

import numpy as np
import torch

from batchwire_server.pipeline.reach import ABSENT, GENERATORS, Place, is_a, namespace, walk
from batchwire_server.sampling.keys import derive_key, digest

_SEEDS = struct.Struct("<QIQI")
_MOST = 4096  # Each takes about 15 microseconds a batch. Draws from any others do not repeat, which start-up reports.
_GLOBAL = {id(one) for one in (random.seed.__self__, np.random.mtrand._rand, torch.default_generator)}  # type: ignore[attr-defined]

# By id, each generator and its state when it was first found. Pipelines may share one, and so move it for each other.
_first_states: dict[int, tuple[Any, str]] = {}


def seed_generators(purpose: str, seed: int, epoch: int, position: int) -> int:
    """Gives `random`, NumPy and torch a seed each, so their streams differ. Returns a fourth, for user code."""
    words = hashlib.blake2b(f"{purpose}:{seed}:{epoch}:{position}".encode(), digest_size=_SEEDS.size).digest()
    for_random, for_numpy, for_torch, for_user = _SEEDS.unpack(words)
    random.seed(for_random)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)  # A hundred times faster than torch.manual_seed.
    return int(for_user)


def reseed(generator: Any, seed: int) -> None:
    """In place, since others may hold the generator too."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, random.Random) or type(generator._bit_generator) is np.random.MT19937:
        generator.seed(seed % 2**32)
    else:
        generator.set_state(np.random.RandomState(type(generator._bit_generator)(seed)).get_state(legacy=False))


def _is_owned(value: Any) -> bool:
    return is_a(value, GENERATORS) and id(value) not in _GLOBAL and not is_a(value, random.SystemRandom)


def _state(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return digest(generator.get_state().numpy().tobytes())
    if isinstance(generator, np.random.RandomState):
        return digest(pickle.dumps(generator.get_state(legacy=False)))
    bits = getattr(generator, "bit_generator", generator)
    return digest(pickle.dumps(bits.getstate() if isinstance(bits, random.Random) else bits.state))


class Generators:
    """The generators that some objects can reach. Each draws a stream of its own, named by its path.

    Generators that are found in one state share a stream. That is how an image and its mask get the same flip.
    """

    def __init__(self, roots: Mapping[str, Any], worker_seeds: Collection[int] = ()) -> None:
        """A variable that holds one of `worker_seeds` was given it by `worker_init_fn`, and is seeded too."""
        self._roots = roots
        self.streams: dict[str, int] = {}  # By path.
        self._places: list[Place] = []
        self._unwatched: set[str] = set()
        found = walk(roots) if worker_seeds else ()
        self._seeds = [one for one in found if type(one.value) is int and one.value in worker_seeds]
        self.search(first=True)

    @property
    def paths(self) -> list[str]:
        """The nearest path to each."""
        nearest = {id(place.value): place for place in reversed(self._places)}
        return [place.path for place in (*self._places, *self._seeds) if nearest.get(id(place.value), place) is place]

    def states(self) -> list[str]:
        return [_state(one) for place in self._places if _is_owned(one := place.read())]

    def seed(self, seed: int, variant: int = 0) -> None:
        """Each `variant` gives other draws, and leaves the seeds that `worker_init_fn` kept as it had them."""
        done = set()
        for place in self._places:
            if id(generator := place.read()) not in done and _is_owned(generator):
                done.add(id(generator))
                reseed(generator, derive_key("owned", seed, variant, self.streams[place.path]))
        for place in self._seeds:
            place.write(place.value if variant else seed)

    def search(self, first: bool = False, regroup: bool = False) -> bool:
        """Whether there are more. `regroup` pairs them anew, so their states must be the same in every worker."""
        places = list(walk(self._roots))
        known = {place.path for place in self._places}
        self._places = [place for place in places if _is_owned(place.value)][:_MOST]
        streams = self.streams = {} if regroup else dict(self.streams)
        by_id = {id(place.value): streams[place.path] for place in self._places if place.path in streams}
        by_state: dict[str, int] = {}
        for path, _, _, generator, *_ in self._places:
            if id(generator) not in by_id:
                state = _state(generator)
                if first:
                    state = _first_states.setdefault(id(generator), (generator, state))[1]
                by_id[id(generator)] = by_state.setdefault(state, derive_key(ascii(path)))
            streams.setdefault(path, by_id[id(generator)])
        self._watch([place for place in places if not place.sampled and place.path not in self._unwatched])
        return any(place.path not in known for place in self._places)

    def _watch(self, places: list[Place]) -> None:
        """Notes where code that makes a generator on first use would put it."""
        empty = [place for place in places if type(place.value) in (dict, list) and not place.value]
        spaces = {id(own): own for place in places if (own := namespace(place.value)) is not None}
        self._empty, self._sized = empty, [*(place.value for place in empty), *spaces.values()]
        self._sizes = list(map(len, self._sized))
        unset = [place for place in places if place.value is None and not str(place.key).startswith("__")]
        self._unset = [place for place in unset if type(place.holder) is dict]
        self._holders, self._keys = [place.holder for place in self._unset], [place.key for place in self._unset]
        self._others = [place for place in unset if type(place.holder) is not dict]
        self._others += [place for place in places if place.value is ABSENT or _is_owned(place.value)][:_MOST]

    def appeared(self) -> bool:
        """Whether user code has made a generator since the last call. What it drew from that was not seeded."""
        if (
            list(map(len, self._sized)) == self._sizes
            and not (self._unset and any(map(is_not, map(dict.get, self._holders, self._keys), repeat(None))))
            and not (self._others and any(place.read() is not place.value for place in self._others))
        ):
            return False
        changed = [place for place in (*self._unset, *self._others) if place.read() is not place.value]
        # Once is enough: a variable that changes with every sample would cost a search for every batch.
        self._unwatched.update(place.path for place in (*changed, *(one for one in self._empty if one.value)))
        return self.search() or any(_is_owned(place.value) for place in changed)
