"""The world that an offloaded function is called in: a process group with no other member, and its variables.

The server deals batches to the trainer's ranks, so it builds the data of all, as rank 0 of 1. What the function asks
about its world is noted. Where it has asked, the trainer has it called as real ranks too, for their batch sizes and
for the other values that it returns.
"""

import ast
import inspect
import os
import sys
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from batchwire.errors import SettingsError
from batchwire.offloading.marks import WORKER_VARIABLE
from batchwire.offloading.roles import role_of
from batchwire_server.pipeline.reach import is_users_frame

_BACKEND = "batchwire"
_VARIABLES = {"RANK": "rank", "LOCAL_RANK": "rank", "WORLD_SIZE": "size"}


@dataclass
class World:
    """A rank and a world size, and what has been asked of them."""

    rank: int = 0
    size: int = 1
    asked: set[str] = field(default_factory=set)  # "rank" and "size", but not for a DistributedSampler alone.
    sources: set[str] = field(default_factory=set)  # The parameters that it took them from, or "launcher".
    has_counted: bool = False  # It has taken the length of a rank's share.

    def note(self, role: str, word: str, code: CodeType | None, source: str = "launcher") -> int:
        """`word` is how `code` has named it."""
        self.sources.add(source)
        if code is None or not _is_for_samplers(code, word):
            self.asked.add(role)
        return self.rank if role == "rank" else self.size

    def note_param(self, name: str, code: CodeType | None) -> None:
        if role := role_of(name):
            self.note(role, name.rpartition(".")[2], code, name)


_current = World()


@contextmanager
def entered(world: World) -> Iterator[None]:
    global _current
    _current, length, environ = world, DistributedSampler.__len__, type(os.environ)

    def counted(sampler: DistributedSampler[Any]) -> int:
        world.has_counted = True
        return length(sampler)

    def variable(variables: Any, name: str) -> Any:
        if name in _VARIABLES and is_users_frame(frame := _caller("os", "collections.abc")):
            return str(world.note(_VARIABLES[name], name, frame.f_code))
        return environ.__getitem__(variables, name)

    with ExitStack() as undo:
        if dist.is_available() and not dist.is_initialized():
            _join_group()
            if not os.environ.get(WORKER_VARIABLE):  # In a worker it stays, for datasets that ask as they iterate.
                undo.callback(dist.destroy_process_group)
        for owner, name, value in (
            (DistributedSampler, "__len__", counted),
            (os.environ, "__class__", type(environ.__name__, (environ,), {"__getitem__": variable})),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _caller(*passed: str) -> FrameType:
    """The nearest frame outside this module and those."""
    frame = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(
        tuple(f"{name}." for name in (__name__, *passed))
    ):
        frame = frame.f_back
    return frame


def _ask_group(role: str, word: str) -> int:
    frame = _caller("torch.distributed")
    if frame.f_globals.get("__name__") == DistributedSampler.__module__:
        _current.sources.add("launcher")
    elif sys._getframe(2).f_code.co_name in ("get_rank", "_get_group_size") or sys._getframe(2) is frame:
        _current.note(role, word, frame.f_code)
    return _current.rank if role == "rank" else _current.size


def _join_group() -> None:
    """A backend of our own opens no socket and starts no thread, so the process can still be forked."""

    class Done:
        """A collective that had nobody to wait for."""

        def wait(self, *_: Any, **__: Any) -> bool:
            return True

    class Alone(dist.ProcessGroup):
        """A process group whose other members, if it has any, are make-believe."""

        def rank(self) -> int:
            return _ask_group("rank", "get_rank")

        def size(self) -> int:
            return _ask_group("size", "get_world_size")

        def getBackendName(self) -> str:
            return _BACKEND

        def barrier(self, *_: Any, **__: Any) -> Any:
            return Done()

        def allreduce(self, *_: Any, **__: Any) -> Any:
            if _current.size > 1:
                raise SettingsError("it exchanges data with the other ranks, and the server has none.")
            return Done()

        broadcast = allreduce

        def allgather(self, outputs: Any, inputs: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
            done = self.allreduce()
            for (output,), tensor in zip(outputs, inputs, strict=True):
                output.copy_(tensor)
            return done

    def create(_: object, rank: int, size: int, __: object) -> Alone:
        return Alone(rank, size)  # type: ignore[call-arg, arg-type, unused-ignore]

    if not hasattr(dist.Backend, _BACKEND.upper()):
        dist.Backend.register_backend(_BACKEND, create, devices=["cpu"])
    hook = sys.excepthook
    dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    sys.excepthook = hook
    _current.asked.clear()
    _current.sources.clear()


@cache
def _is_for_samplers(code: CodeType, word: str) -> bool:
    """Whether it names this word only as a whole argument of a `DistributedSampler`, which the server sees through."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError, TypeError):
        return False
    given: list[ast.expr] = []
    for call in nodes:
        if isinstance(call, ast.Call) and _word_of(call.func) == DistributedSampler.__name__:
            values = [*call.args[1:3], *(one.value for one in call.keywords if one.arg in ("num_replicas", "rank"))]
            given += [value.func if isinstance(value, ast.Call) else value for value in values]
    mentions = [node for node in nodes if _word_of(node) == word]
    return bool(mentions) and all(node in given for node in mentions)


def _word_of(node: ast.AST) -> object:
    return getattr(node, "id", None) or getattr(node, "attr", None) or (isinstance(node, ast.Constant) and node.value)
