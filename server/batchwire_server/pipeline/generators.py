"""The random generators that a pipeline's own code holds, found and seeded with no help from it."""

import hashlib
import pickle
import random
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import repeat
from operator import is_not
from typing import Any

import numpy as np
import torch

from batchwire_server.pipeline.reach import ABSENT, GENERATORS, Place, is_a, namespace, walk
from batchwire_server.sampling.keys import derive_key, digest

_SEEDS = struct.Struct("<QIQI")
_MOST = 4096  # Each takes about 15 microseconds a batch. Draws from any others do not repeat, which start-up reports.
_GLOBALS = random.seed.__self__, np.random.mtrand._rand, torch.default_generator  # type: ignore[attr-defined]
_GLOBAL = set(map(id, _GLOBALS))
GLOBAL_NAMES = "the random module", "NumPy's global generator", "torch's global generator"

seeded_last: dict[str, Any] = {}  # By path, the owned generators of the batch that is being made.

# By id, each generator with its state when it was first found. Pipelines may share one, and so move it for each other.
_first_states: dict[int, tuple[Any, Any]] = {}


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


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    bits = getattr(generator, "bit_generator", generator)
    return bits.getstate() if isinstance(bits, random.Random) else bits.state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def _state_digest(generator: Any) -> str:
    return digest(pickle.dumps(_get_state(generator)))


def global_states() -> list[Any]:
    return list(map(_get_state, _GLOBALS))


def quick_states(owned: Iterable[Any]) -> list[Any]:
    """Those of the global generators and then of these, as values that `==` can compare."""

    def flat(state: Any) -> Any:
        if type(state) is dict:
            return [flat(one) for one in state.values()]
        return state.tobytes() if type(state) is np.ndarray else state

    def spawned(generator: Any) -> int:
        """`spawn` gives other children each time, and leaves the state as it is."""
        sequence = getattr(getattr(generator, "bit_generator", generator), "_seed_seq", None)
        return getattr(sequence, "n_children_spawned", 0)

    return [(flat(_get_state(one)), spawned(one)) for one in (*_GLOBALS, *owned)]


def set_global_states(states: list[Any]) -> None:
    for generator, state in zip(_GLOBALS, states, strict=True):
        _set_state(generator, state)


def is_unseeded(value: Any) -> bool:
    """Whether it is a generator of NumPy's that took its seed from the system. Python's and torch's do not tell."""
    if not is_a(value, np.random.Generator):
        return False
    entropy = getattr(getattr(value.bit_generator, "_seed_seq", None), "entropy", None)
    return type(entropy) is int and entropy.bit_length() > 96


def owned_states(roots: Mapping[str, Any]) -> dict[Any, str]:
    """The generators that some objects can reach, each with a digest of its state."""
    return {place.value: _state_digest(place.value) for place in walk(roots) if _is_owned(place.value)}


@contextmanager
def put_back(roots: Mapping[str, Any]) -> Iterator[None]:
    """Undoes what the block draws from the generators that some objects can reach."""
    saved = [(place.value, _get_state(place.value)) for place in walk(roots) if _is_owned(place.value)]
    try:
        yield
    finally:
        for generator, state in saved:
            _set_state(generator, state)


class Generators:
    """The generators that some objects can reach. Each draws a stream of its own, named by its path.

    Generators that are found in one state share a stream. That is how an image and its mask get the same flip.
    """

    appearances = 0  # It grows whenever this process finds that user code has made a generator.

    def __init__(self, roots: Mapping[str, Any], worker_seeds: Collection[int] = ()) -> None:
        """A variable that holds one of `worker_seeds` was given it by `worker_init_fn`, and is seeded too."""
        self._roots = roots
        self.streams: dict[str, int] = {}  # By path.
        self._places: list[Place] = []
        self._unwatched: set[str] = set()
        self.first_uses = 0  # How often user code was seen to keep something that it had not had before.
        found = walk(roots) if worker_seeds else ()
        self._seeds = [one for one in found if type(one.value) is int and one.value in worker_seeds]
        self.search()
        for place in self._places:
            _first_states.setdefault(id(place.value), (place.value, _get_state(place.value)))
        if self._places:
            self.reset()
            self._group({})

    @property
    def paths(self) -> list[str]:
        """The nearest path to each."""
        nearest = {id(place.value): place for place in reversed(self._places)}
        return [place.path for place in (*self._places, *self._seeds) if nearest.get(id(place.value), place) is place]

    def states(self) -> dict[int, str]:
        """A digest of each one's state, by its id."""
        return {id(one): _state_digest(one) for place in self._places if _is_owned(one := place.read())}

    @contextmanager
    def put_back(self) -> Iterator[None]:
        """Undoes what the block draws from them and from the global generators."""
        owned = [one for place in self._places if _is_owned(one := place.read())]
        saved = [(one, _get_state(one)) for one in (*_GLOBALS, *owned)]
        try:
            yield
        finally:
            for generator, state in saved:
                _set_state(generator, state)

    def reset(self, but: Collection[int] = ()) -> None:
        """Puts each back as user code made it, `but` those with these ids."""
        for key in {id(place.read()) for place in self._places}.difference(but) & _first_states.keys():
            _set_state(*_first_states[key])
        for place in self._seeds:
            place.write(place.value)

    def seed(self, seed: int, variant: int = 0) -> None:
        """Each `variant` gives other draws, and leaves the seeds that `worker_init_fn` kept as it had them."""
        done = set()
        seeded_last.clear()
        for place in self._places:
            if id(generator := place.read()) not in done and _is_owned(generator):
                done.add(id(generator))
                seeded_last[place.path] = generator
                reseed(generator, derive_key("owned", seed, variant, self.streams[place.path]))
        for place in self._seeds:
            place.write(place.value if variant else seed)

    def search(self, regroup: bool = False) -> bool:
        """Whether there are more. `regroup` pairs them anew, so their states must be the same in every worker."""
        places, self._unwatched = list(walk(self._roots)), set() if regroup else self._unwatched
        known = {place.path for place in self._places}
        self._places = [place for place in places if _is_owned(place.value)][:_MOST]
        self._group({} if regroup else dict(self.streams))
        self._watch = _Watch([place for place in places if not place.sampled and place.path not in self._unwatched])
        return any(place.path not in known for place in self._places)

    def _group(self, streams: dict[str, int]) -> None:
        by_id = {id(place.value): streams[place.path] for place in self._places if place.path in streams}
        by_state: dict[str, int] = {}
        for path, _, _, generator, *_ in self._places:
            if id(generator) not in by_id:
                by_id[id(generator)] = by_state.setdefault(_state_digest(generator), derive_key(ascii(path)))
            streams.setdefault(path, by_id[id(generator)])
        self.streams = streams

    def appeared(self) -> bool:
        """Whether user code has made a generator since the last call. What it drew from that was not seeded."""
        if not (changed := self._watch.changes()):
            return False
        self.first_uses += 1
        # Once is enough: a variable that changes with every sample would cost a search for every batch.
        self._unwatched.update(path for path, _ in changed)
        if not any(_is_owned(place.value) for _, value in changed for place in walk({"": value})):
            return False
        paths = {place.path for place in self._places}
        Generators.appearances += 1
        return self.search() or any(path in paths for path, _ in changed)


class _Watch:
    """The places where code that makes something on first use would put it. Each is reported once."""

    def __init__(self, places: list[Place]) -> None:
        self._empty = [place for place in places if type(place.value) in (dict, list) and not place.value]
        self._spaces = [*{id(own): own for place in places if (own := namespace(place.value)) is not None}.values()]
        unset = [place for place in places if place.value is None and not str(place.key).startswith("__")]
        self._unset = [place for place in unset if type(place.holder) is dict]
        self._others = [place for place in unset if type(place.holder) is not dict]
        self._others += [place for place in places if place.value is ABSENT or _is_owned(place.value)][:_MOST]
        self._index()

    def _index(self) -> None:
        """Lays them out so that a look at all of them, which follows every batch, runs in C."""
        self._sized = [*self._spaces, *(place.value for place in self._empty)]
        self._sizes = list(map(len, self._sized))
        self._holders, self._keys = [place.holder for place in self._unset], [place.key for place in self._unset]

    def changes(self) -> list[tuple[str, Any]]:
        """Each new value, with its path unless it is a new attribute."""
        if (
            list(map(len, self._sized)) == self._sizes
            and not (self._unset and any(map(is_not, map(dict.get, self._holders, self._keys), repeat(None))))
            and not (self._others and any(place.read() is not place.value for place in self._others))
        ):
            return []
        sizes = zip(self._spaces, self._sizes, strict=False)
        found = [("", [*own.values()][size:]) for own, size in sizes if len(own) > size]
        found += [(place.path, place.value) for place in self._empty if place.value]
        self._empty = [place for place in self._empty if not place.value]
        for places in (self._unset, self._others):
            found += [(place.path, now) for place in places if (now := place.read()) is not place.value]
            places[:] = [place for place in places if place.read() is place.value]
        self._index()
        return found
