"""The step from the server's world of one to the trainer's ranks.

The data is built once, for rank 0 of 1, and each loader takes its rank's share of that. A function that asks about its
world may also divide a batch size by it, count steps, or give a loader to one rank only. So the server calls such a
function again as real ranks, and those answers decide all but the data.
"""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch.distributed

from batchwire.errors import SettingsError
from batchwire.integrations.accelerate import _accelerator_state
from batchwire.integrations.script import mentions
from batchwire.loops.cautions import warn
from batchwire.offloading.roles import AS_RANK, GLOBAL_RANKS, SIZES, roles_in, word_of
from batchwire.offloading.shapes import holds_data
from batchwire.ranks import find_ranks
from batchwire.wire.params import Params

_SHARDING_FRAMEWORKS = ("lightning", "pytorch_lightning")

_calls = Counter[str]()


@dataclass(frozen=True)
class Answer:
    """The server's account of one call. One that has no decorator there has only the shape."""

    shape: Mapping[str, Any]
    loaders: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # Facts about each.
    arguments: Mapping[str, Any] = field(default_factory=dict)  # The shape of each that it has changed.
    attributes: Mapping[str, Any] = field(default_factory=dict)  # The same, of a data module.
    globals: Mapping[str, str] = field(default_factory=dict)
    asked: tuple[str, ...] = ()  # "rank" and "size", but not for a DistributedSampler alone.
    sources: tuple[str, ...] = ()  # The parameters that it took them from, or "launcher".
    has_counted: bool = False  # It has taken the length of a rank's share.
    kept: tuple[str, ...] = ()  # Attributes of namespaces that its loaders may read as they run.
    sharing: tuple[str, ...] = ()  # Loaders whose shuffling DistributedSampler is another's too.
    generators: Mapping[str, str] = field(default_factory=dict)  # By loader, the first with its sampler's generator.
    has_drawn: bool = False  # It has split or shuffled with a global generator that it has not seeded.

    @classmethod
    def of(cls, shape: Mapping[str, Any]) -> Self:
        known = {one.name for one in fields(cls)}
        account = {name: value for name, value in shape.get("call", {}).items() if name in known}
        return cls({name: value for name, value in shape.items() if name != "call"}, **account)

    @property
    def values(self) -> list[Any]:
        return [self.shape, self.arguments, self.attributes]

    @property
    def has_data(self) -> bool:
        return any(map(holds_data, (self.shape, *self.arguments.values(), *self.attributes.values())))


class Worlds:
    """One call's parameters for each world, and the settings that its loaders need in the real one."""

    def __init__(self, name: str, params: Params, options: Mapping[str, Any], ranks: tuple[int, int] | None) -> None:
        self._name, self._params, self._is_sharded_anyway = name, params, ranks is not None
        self._rank, self._size = ranks or (0, 1)
        if ranks is None:
            with suppress(SettingsError):  # The loader says so, if it is still unknown at its first loop.
                self._rank, self._size = find_ranks(options.get("rank"), options.get("world_size"))
        local = os.environ.get("LOCAL_RANK", "")
        own_ranks = {self._rank, int(local) if local.isdecimal() else self._rank}
        self._roles = roles_in(params, own_ranks, self._size)
        self.of_one = params | {name: int(role == "size") for name, role in self._roles.items()}
        self._options: dict[str, dict[str, Any]] = {}
        self._has_options = "world_size" in options

    @property
    def is_alone(self) -> bool:
        return self._size == 1

    @property
    def is_first(self) -> bool:
        return self._rank == 0

    def options_for(self, loader: str) -> dict[str, Any]:
        return self._options.get(loader, {})

    def has_spurious_sampler(self, loader: str, served: Answer) -> bool:
        """Whether it has a `DistributedSampler` only because the server has a process group, which this run lacks."""
        is_distributed = served.loaders.get(loader, {}).get("order") == "distributed"
        return is_distributed and "launcher" in served.sources and self.is_alone and not _has_group()

    def settle(self, served: Answer, rehearse: Callable[[Params], Answer]) -> Answer:
        """The answer for this rank."""
        given = self._given_ranks(served)
        if given is not None and (given[1] > 1 or "size" not in served.asked):
            self._rank, self._size = given
        first = last = own = served
        if self._size > 1 and (served.asked or (served.has_counted and served.has_data)):
            try:
                first = last = own = rehearse(self._as_rank(0))
                if "rank" in first.asked:
                    last = rehearse(self._as_rank(self._size - 1))
                if first.values != last.values and self._rank:
                    own = rehearse(self._params | {AS_RANK: [self._rank, self._size]})
            except SettingsError as error:
                first = last = own = served
                warn(
                    f"{self._name} asks for its rank or the world size, and the server could call it only as rank 0 "
                    f"of 1. A batch size or a count that it derives from them is wrong for {self._size} ranks. {error}"
                )
        for name in own.loaders:
            if name not in served.loaders:
                raise SettingsError(
                    f"{self._name} returns {name} on {self._size} ranks, and not on one. The server builds the data "
                    "of all ranks as rank 0 of 1, so return the same loaders there."
                )
            self._options[name] = self._loader_options(name, served, first, last, own, given)
        return own

    def _given_ranks(self, served: Answer) -> tuple[int, int] | None:
        """Those among its arguments, where it has used no others. They may be a subgroup's, or a lone evaluator's."""
        used = {word_of(name): self._params[name] for name in served.sources if name in self._roles}
        rank, size = (next((used[word] for word in words if word in used), None) for words in (GLOBAL_RANKS, SIZES))
        if size is not None and size > self._size == 1:  # The process group is yet to come.
            self._size = size
        if rank is None or size is None or rank >= size or "launcher" in served.sources or self._has_options:
            return None
        return rank, size

    def _as_rank(self, rank: int) -> Params:
        sizes = [self._params[name] for name, role in self._roles.items() if role == "size"]
        within = min(rank, max(sizes, default=self._size) - 1)  # Those of the arguments may be a subgroup's.
        ranks = [name for name, role in self._roles.items() if role == "rank"]
        changed = {name: 0 if word_of(name) == "node_rank" else within for name in ranks}
        return self._params | changed | {AS_RANK: [rank, self._size]}

    def _loader_options(
        self, name: str, served: Answer, first: Answer, last: Answer, own: Answer, given: tuple[int, int] | None
    ) -> dict[str, Any]:
        whole, facts = served.loaders[name], own.loaders[name]
        options: dict[str, Any] = {}
        if None not in (facts["batch_size"], whole["batch_size"]):
            options = {"batch_size": facts["batch_size"]} if facts["batch_size"] != whole["batch_size"] else {}
        elif own is not served and "size" in own.asked and not facts.get("limits") == whole.get("limits") != "null":
            warn(
                f"{name} makes its own batches, and was built for a world size of 1. If {self._name} divides their "
                f"size by the world size, they are {self._size} times too large: divide before the call."
            )
        for key in ("shuffle", "drop_last"):  # As where only a world of several gets the sampler that shuffles.
            if key in facts and facts[key] != whole.get(key, facts[key]):
                options[key] = facts[key]
        if name not in first.loaders or name not in last.loaders:
            return options | {"rank": 0, "world_size": 1}
        is_split = facts["order"] == "distributed" or facts["size"] != whole["size"]
        if not is_split and first.loaders[name] != last.loaders[name]:
            is_split = facts["size"] is None and "size" in own.asked
            if not is_split:
                warn(
                    f"{self._name} seems to give each rank other data for {name}, and only rank 0's is served. Make "
                    "it return the data of all ranks when the world size is 1, or leave the split to the loader."
                )
        elif not is_split and not self._is_sharded_anyway and not self._has_options:
            is_left_whole = any(one["order"] == "distributed" for one in own.loaders.values())
            if is_left_whole and facts["order"] == "sequential":
                return options | {"rank": 0, "world_size": 1}  # The script means each rank to loop over all of it.
            # A shuffled one stays shared, since the ranks have one seed, and would all train on the same batches.
            is_in_doubt = facts["order"] == "sequential" or (is_left_whole and facts["order"] == "random")
            if is_in_doubt and self._size > 1 and not _has_sharding_framework():
                warn(
                    f"{name} has no DistributedSampler, so each rank would loop over all of it. Now each of the "
                    f"{self._size} gets a share. Give it a DistributedSampler to say that this is meant, or return "
                    "it from a function of its own with @batchwire.offload(world_size=1) to keep it whole."
                )
        if given is not None and (is_split or given[1] > 1):
            options |= {"rank": given[0], "world_size": given[1]}
        return options


def _has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _has_sharding_framework() -> bool:
    """Transformers imports Accelerate for scripts that never use it."""
    is_accelerated = bool(_accelerator_state()) or mentions("Accelerator", "accelerator")
    return is_accelerated or any(one in sys.modules for one in _SHARDING_FRAMEWORKS)


def check_agreement(name: str, decisive: str, site: str) -> None:
    """Through the process group's store, where no rank waits for another: not all of them need make the call."""
    if not _has_group():
        return
    _calls[key := f"batchwire/{name}/{site}"] += 1
    own = first = hashlib.sha256(decisive.encode()).hexdigest()
    with suppress(AttributeError, RuntimeError):
        store = torch.distributed.distributed_c10d._get_default_store()
        first = store.compare_set(f"{key}/{_calls[key]}", "", own).decode()
    if first != own:
        warn(
            f"Another rank has called {name} with other values than these: {decisive:.400}. Each gets a build of its "
            "own and takes only its share of that, so samples may be missed or repeated, and one rank's state fits no "
            "other. Pass the same on every rank. The rank itself may go in an argument named rank."
        )
