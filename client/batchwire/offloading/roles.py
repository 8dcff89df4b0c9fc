"""The parameters that hold a process's rank or the world size, which are known by their names."""

from collections.abc import Collection

from batchwire.wire.params import Params

AS_RANK = "$as"  # A parameter: [rank, world size]. The server calls the function as that rank, and serves nothing.

GLOBAL_RANKS = ("dp_rank", "data_parallel_rank", "global_rank", "world_rank", "rank", "process_index")
SIZES = ("dp_size", "dp_world_size", "data_parallel_size", "world_size", "num_replicas")
_RANKS = (*GLOBAL_RANKS, "local_rank", "node_rank", "gpu")
_UNSURE = ("rank", "gpu")  # Also a matrix's rank, and a count of devices.


def word_of(name: str) -> str:
    return name.rpartition(".")[2]


def role_of(name: str) -> str | None:
    return "rank" if word_of(name) in _RANKS else "size" if word_of(name) in SIZES else None


def roles_in(params: Params, own_ranks: Collection[int]) -> dict[str, str]:
    """`own_ranks` are what the launcher has told this process. Negative values stand for "not distributed"."""
    found = {name: role for name, one in params.items() if (role := role_of(name)) and type(one) is int and one >= 0}
    size = max((params[name] for name, role in found.items() if role == "size"), default=0)
    return {
        name: role
        for name, role in found.items()
        if (params[name] > 0 if role == "size" else word_of(name) not in _UNSURE)
        or (role == "rank" and (params[name] in own_ranks or (size > 1 and params[name] < size)))
    }
