"""The parameters that hold a process's rank or the world size, which are known by their names."""

from collections.abc import Collection

from batchwire.wire.params import Params

AS_RANK = "$as"  # A parameter: [rank, world size]. The server calls the function as that rank, and serves nothing.

GLOBAL_RANKS = ("dp_rank", "data_parallel_rank", "global_rank", "world_rank", "ddp_rank", "rank", "process_index")
SIZES = ("dp_size", "dp_world_size", "data_parallel_size", "ddp_world_size", "world_size", "num_replicas")
_RANKS = (*GLOBAL_RANKS, "local_rank", "ddp_local_rank", "node_rank", "gpu")
_UNSURE = ("rank", "gpu")  # Also a matrix's rank, and a count of devices.


def word_of(name: str) -> str:
    return name.rpartition(".")[2]


def role_of(name: str) -> str | None:
    return "rank" if word_of(name) in _RANKS else "size" if word_of(name) in SIZES else None


def roles_in(params: Params, own_ranks: Collection[int], own_size: int) -> dict[str, str]:
    """Those whose values fit what the launcher has told this process, or fit each other. -1 is "not distributed"."""
    numbers = {name: one for name, one in params.items() if type(one) is int and one >= 0}
    ranks = {name: one for name, one in numbers.items() if role_of(name) == "rank"}
    sizes = {
        name: one
        for name, one in numbers.items()
        if role_of(name) == "size" and (one == own_size or any(rank < one for rank in ranks.values()))
    }
    most = max(sizes.values(), default=0)
    sure = [name for name, one in ranks.items() if word_of(name) not in _UNSURE or one in own_ranks or one < most]
    return dict.fromkeys(sure, "rank") | dict.fromkeys(sizes, "size")
