"""What the variables of the calling script say about its place. This is guesswork, so only warnings rest on it."""

import dis
import numbers
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

from batchwire.integrations.callers import frames, module_of

_LIBRARIES = ("accelerate", "batchwire", "torch")
_EPOCH = re.compile(r"(cur_|current_|i_)?epoch(_i|_id|_idx|_index|_num)?")
_EPOCHS = re.compile(r"(num_|n_|max_|total_)?(train_)?epochs", re.IGNORECASE)


def script_epoch() -> int | None:
    """The nearest `epoch` that is a running loop's variable or a function's argument, and not one left over."""
    for frame in _script_frames():
        code = frame.f_code
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name in filter(_EPOCH.fullmatch, (*code.co_varnames, *code.co_cellvars, *code.co_names)):
            if (name in arguments and not _is_a_count(frame, name)) or _is_set_by_running_loop(frame, name):
                value = frame.f_locals.get(name, frame.f_globals.get(name))
                if isinstance(value, numbers.Integral):
                    return int(value)
    return None


def looks_resumed() -> bool:
    """Whether an option such as `--resume` is set, or a checkpoint with an epoch is at hand."""
    for name, value in _variables():
        if type(value) is dict and name.startswith(("checkpoint", "ckpt")) and "epoch" in value:
            return True
        # A run that resumes only if it finds a checkpoint has such options set from its start.
        is_path = issubclass(type(value), str | os.PathLike)
        if "resum" in name and "auto" not in name and (value is True or (is_path and os.path.exists(value))):
            return True
    return False


def script_epochs() -> set[int]:
    """The values of `epochs`, `args.num_train_epochs` and the like."""
    return {value for name, value in _variables() if type(value) is int and _EPOCHS.fullmatch(name)}


def mentions(*names: str) -> bool:
    """Whether the running code, or a function beside it, uses an attribute or a variable of one of these names."""
    for frame in _script_frames():
        beside = [one for one in [*frame.f_globals.values()] if type(one) is FunctionType]
        codes = [frame.f_code, *(one.__code__ for one in beside if one.__globals__ is frame.f_globals)]
        if any(name in code.co_names or name in code.co_varnames for code in codes for name in names):
            return True
    return False


def _variables() -> Iterator[tuple[str, Any]]:
    """With the attributes of parsed arguments."""
    for frame in _script_frames():
        for name, value in [*frame.f_locals.items(), *frame.f_globals.items()]:
            options = vars(value) if type(value) in (Namespace, SimpleNamespace) else {str(name): value}
            yield from options.items()


def _script_frames() -> Iterator[FrameType]:
    return (frame for frame in frames() if module_of(frame).partition(".")[0] not in _LIBRARIES)


def _is_a_count(frame: FrameType, name: str) -> bool:
    """As in `for _ in range(epoch)`."""
    is_in_range = False
    for step in dis.get_instructions(frame.f_code):
        if step.opname.startswith("LOAD_") and step.argval in ("range", "trange"):
            is_in_range = True
        elif step.opname.startswith("CALL"):
            is_in_range = False
        elif is_in_range and name in (step.argval if type(step.argval) is tuple else [step.argval]):
            return True
    return False


def _is_set_by_running_loop(frame: FrameType, name: str) -> bool:
    """A loop reaches from the target of a backward jump to that jump."""
    steps = list(dis.get_instructions(frame.f_code))
    stores = [
        step.offset
        for step in steps
        # From Python 3.13 on, one instruction may name two variables.
        if step.opname.startswith("STORE_") and name in (step.argval if type(step.argval) is tuple else [step.argval])
    ]
    loops = [
        range(step.argval, step.offset)
        for step in steps
        if "JUMP_BACKWARD" in step.opname and not step.opname.endswith("NO_INTERRUPT")
    ]
    return any(frame.f_lasti in loop and store in loop for loop in loops for store in stores)
