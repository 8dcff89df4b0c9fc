"""One build: the call of a served function or data module, and the account of it that an offloading trainer gets."""

import hashlib
import inspect
import json
import pickle
import random
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from batchwire.errors import SettingsError
from batchwire.offloading.absent import Absent
from batchwire.offloading.ambient import read_globals, words_of
from batchwire.offloading.roles import AS_RANK
from batchwire.offloading.stages import LOADERS, STAGES, is_data_module
from batchwire.wire.codec.encode import encode_batch
from batchwire.wire.params import Params, pack, same
from batchwire.wire.settings import MAX_WORLD_SIZE
from batchwire_server.pipeline.definition import is_streamed
from batchwire_server.pipeline.fetcher import USER_FAILURES
from batchwire_server.sources.python.calling import arguments, call
from batchwire_server.sources.python.data_modules import Run, every_loader
from batchwire_server.sources.python.namespaces import Reads, Watched, own, written_to
from batchwire_server.sources.python.offer import Offer
from batchwire_server.sources.python.results import Parts, Shape, inner_loader
from batchwire_server.sources.python.world import World, entered

_SHARES = {"num_samples", "total_size", "num_replicas"}  # Attributes of a DistributedSampler that follow its world.
_ORDERS: dict[str, Any] = {
    "distributed": DistributedSampler,
    "sequential": SequentialSampler,
    "random": RandomSampler | SubsetRandomSampler | WeightedRandomSampler,
}
_SHUFFLES = {"random_split", "randperm", "shuffle", "permutation", "sample", "choice", "train_test_split"}
_SEEDINGS = {"manual_seed", "set_seed", "seed_everything"}


class Build(NamedTuple):
    """What is to be served, by name; the shape for the trainer; and the attributes of namespaces that were read."""

    parts: dict[str, Any]
    shape: Shape
    read: frozenset[str] | None = None


def seed_globals() -> None:
    """So that data drawn at import is the same in every worker, and after every restart."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def of_object(name: str, value: Any) -> Build:
    if is_data_module(value):
        with entered(world := World()):
            value = every_loader(name, value, world, seed_globals)
    parts = Parts(name, value)
    return Build(parts, parts.shape)


def of_call(name: str, function: Any, offer: Offer, params: Params) -> Build:
    params, world, stages = dict(params), World(), None
    if is_rehearsal := AS_RANK in offer.own and AS_RANK in params:
        world = _world(params.pop(AS_RANK))
    if STAGES in offer.own:
        stages = _stages(params.pop(STAGES, offer.defaults[STAGES]))
    account: dict[str, Any] = {"globals": read_globals(function)} if offer.opens_all else {}
    reads = Reads(params, lambda one, frame: world.note_param(one, frame.f_code))
    values = arguments(params, reads.watch)
    seed_globals()
    seeded = _generators()
    with entered(world) if offer.opens_all else nullcontext():
        code = getattr(inspect.unwrap(function), "__code__", None)
        for one in values:
            world.note_param(one, code)
        result = call(function, values)
        run = None if stages is None else Run(result, stages, world, seed_globals)
    if offer.opens_all and run is None and is_data_module(result):
        raise SettingsError("it returns a LightningDataModule. Put @batchwire.offload on that class instead.")
    parts, shape, _ = of_object(name, result if run is None else run.loaders)
    assert isinstance(parts, Parts)
    if offer.opens_all:
        account |= {
            "has_drawn": _has_drawn(function, parts, seeded),  # First, since the facts may load a sample.
            "globals": read_globals(function) | account["globals"],  # Also of the modules that the call has imported.
            "loaders": {key: _facts(part, is_rehearsal) for key, part in parts.items()},
            "arguments": _changed_arguments(params, values, parts),
            "attributes": {} if run is None else run.changes(parts),
            "sharing": _sharing_a_sampler(parts),
            "generators": _generator_owners(parts),
            "asked": sorted(world.asked),
            "sources": sorted(world.sources),
            "has_counted": world.has_counted or bool(code and _SHARES & {*code.co_names}),
        }
        shape = shape | {"call": account}
    del values, result, run
    account["kept"] = reads.seal(list(parts.values()))
    return Build({} if is_rehearsal else dict(parts), shape, reads.names)


def _generators() -> tuple[bytes, bytes]:
    """The state of torch's, and those of the other two."""
    return torch.get_rng_state().numpy().tobytes(), pickle.dumps((random.getstate(), np.random.get_state()))


def _has_drawn(function: Any, parts: Parts, seeded: tuple[bytes, bytes]) -> bool:
    """Whether a split seems to rest on the server's seed. Only torch tells what it was last seeded with."""
    now, words = _generators(), words_of(function)
    datasets = [getattr(inner_loader(part), "dataset", part) for part in parts.values()]
    if torch.initial_seed() or not (words & _SHUFFLES or any(isinstance(one, Subset) for one in datasets)):
        return False
    if words & _SEEDINGS and "Generator" not in words:
        return False
    return now[0] != seeded[0] or (now[1] != seeded[1] and "seed" not in words)


def _world(value: Any) -> World:
    match value:
        case [int(rank), int(size)] if 0 <= rank < size <= MAX_WORLD_SIZE:
            return World(rank, size)
    raise SettingsError(f"{AS_RANK} must be a rank and a world size, not {value!r:.80}.")


def _stages(value: Any) -> list[str | None]:
    if not (isinstance(value, list) and 0 < len(value) <= len(LOADERS) and all(one in [*LOADERS] for one in value)):
        raise SettingsError(f"A data module's stages are {', '.join(map(str, LOADERS))}, not {value!r:.80}.")
    return value


def _changed_arguments(params: Params, values: dict[str, Any], parts: Parts) -> dict[str, Shape]:
    """What the function has assigned to a namespace, or changed in place, and its caller would see."""
    now = {name: value for name, value in values.items() if type(value) in (list, dict)}
    assigned = set()
    for root, watched in values.items():
        if type(watched) is Watched:
            assigned |= {f"{root}.{name}" for name in written_to(watched)}
            now |= {f"{root}.{name}": value for name, value in own(watched).items()}
    changes = {}
    for name, value in now.items():
        with suppress(SettingsError):
            if name not in assigned and (type(value) is Absent or same(pack(name, value), params.get(name))):
                continue
        try:
            changes[name] = parts.shape_of(value, name)
        except SettingsError:
            changes[name] = {"absent": type(value).__name__}
    return changes


def _sharing_a_sampler(parts: Parts) -> list[str]:
    """The loaders that one `set_epoch` would reshuffle together."""
    users: dict[int, list[str]] = {}
    for name, part in parts.items():
        if (loader := inner_loader(part)) is not None:
            sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
            if isinstance(sampler, DistributedSampler) and sampler.shuffle:
                users.setdefault(id(sampler), []).append(name)
    return [name for names in users.values() if len(names) > 1 for name in names]


def _generator_owners(parts: Parts) -> dict[str, str]:
    """For each loader with a generator, the first that has the same. Locally they would take turns at it."""
    firsts: dict[int, str] = {}
    owners = {}
    for name, part in parts.items():
        if (loader := inner_loader(part)) is not None:
            sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
            if (generator := getattr(sampler, "generator", None)) is not None:
                owners[name] = firsts.setdefault(id(generator), name)
    return owners


def _facts(part: Any, with_sample: bool) -> dict[str, Any]:
    """What the trainer compares between worlds."""
    loader = inner_loader(part)
    dataset = getattr(part if loader is None else loader, "dataset", part)
    facts: dict[str, Any] = {"size": None, "batch_size": 1, "order": "other"}
    if not is_streamed(dataset):
        with suppress(TypeError):
            facts["size"] = len(dataset)
    if loader is not None:
        batches: Any = loader.batch_sampler
        sampler = getattr(batches, "sampler", None) if batches is not None else loader.sampler
        facts["order"] = next((name for name, kind in _ORDERS.items() if isinstance(sampler, kind)), "other")
        if facts["order"] != "other":
            facts["shuffle"] = bool(getattr(sampler, "shuffle", facts["order"] == "random"))
        if type(batches) is BatchSampler:
            facts["drop_last"] = batches.drop_last
        limits = {
            name: value
            for name, value in getattr(batches, "__dict__", {}).items()
            if type(value) in (int, float) and any(word in name for word in ("batch_size", "max_"))
        }
        is_stock = type(batches) is BatchSampler
        facts["batch_size"], facts["limits"] = batches.batch_size if is_stock else None, json.dumps(limits or None)
    if with_sample and facts["order"] != "distributed":  # This process serves nothing, so it may load a sample.
        with suppress(*USER_FAILURES):
            seed_globals()
            sample = next(iter(dataset)) if facts["size"] is None else dataset[0]
            collate = default_collate if loader is None or loader.batch_sampler is None else loader.collate_fn
            frame = encode_batch(collate([sample]), {"step": 0, "consumed": 0}, ("types",))
            facts["sample"] = hashlib.sha256(b"".join(frame)).hexdigest()
    return facts
