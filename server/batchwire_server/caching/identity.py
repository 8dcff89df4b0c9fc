"""The digest of a dataset as Python holds it: every value that it can reach, and the user's code that it can run.

Where in doubt it takes in too much, which only costs a cache. It reads functions and not their files, so an edit
elsewhere in a file changes nothing.
"""

import copyreg
import dis
import importlib
import importlib.util
import io
import logging
import mmap
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from multiprocessing.managers import DictProxy, ListProxy
from multiprocessing.sharedctypes import Synchronized, SynchronizedArray
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128

from batchwire_server.caching.arrays import is_plain_tensor, layout_of, values_of
from batchwire_server.caching.texts import paths_in_column, possible_paths
from batchwire_server.pipeline.reach import ABSENT, GENERATORS, attributes, is_a, is_users_code, is_users_module

_FLAT = {type(None), bool, int, float, complex, str, bytes, range, type(...)}
_SEQUENCES = (list, tuple, deque)
_MEMOIZED = type(cache(len))
_IMMUTABLE_TYPE = 1 << 8  # The flag of a class that is written in C.
_CHUNK = 2**14  # Items whose text is made at once.
_DYNAMIC = {"getattr", "vars", "__dict__"}  # With these, a function may use any name of a module that it names.
_OWN_DYNAMIC = {"globals", "eval", "exec"}
_OF_THIS_PROCESS = ("threading", "_thread", "multiprocessing", "concurrent", "queue", "weakref", "_weakrefset", "_abc")
_UNUSED = re.compile(r"__(doc|dict|weakref|firstlineno|slotnames|annotat\w+|dataclass_\w+|orig_bases|parameters)__")

Views = Mapping[type, Callable[[Any], Any]]  # For some classes, the part of an instance that counts.


class Identity:
    """A digest that grows with each value, and what was met on the way."""

    def __init__(self, views: Views = MappingProxyType({})) -> None:
        self._digest, self._views = xxh3_128(), views
        self._seen: dict[int, tuple[int, Any]] = {}  # It keeps each value, so that no id is used twice.
        self._libraries: set[str] = set()
        self.texts: set[str] = set()  # Any of them may be a path.
        self.files: set[str] = set()  # Those that it holds open or mapped.
        self.has_handles = False  # Objects that may hold others.

    def __str__(self) -> str:
        return self._digest.hexdigest()

    def add(self, value: Any) -> "Identity":
        pending = [iter([value])]
        while pending:
            if (one := next(pending[-1], pending)) is pending:
                pending.pop()
                self._write(")")
            elif type(one) in _FLAT:
                self._flat([one], {type(one)})
            elif id(one) in self._seen and type(one) is not tuple:  # Whether equal tuples are one is chance.
                self._write(f"#{self._seen[id(one)][0]}")
            else:
                if type(one) is not tuple:
                    self._seen[id(one)] = len(self._seen), one
                self._write("(")
                pending.append(iter(self._within(one)))
        return self

    def _write(self, text: str) -> None:
        self._digest.update(text.encode(errors="surrogatepass"))

    def _flat(self, items: list[Any], kinds: set[type]) -> None:
        if bytes in kinds:  # Their text would be four times their size.
            for one in items:
                self._digest.update(b"b%d:%b" % (len(one), one) if type(one) is bytes else ascii(one).encode() + b",")
        else:
            self._write(repr(items))
        if str in kinds:
            self.texts |= possible_paths(items)

    def _items(self, items: list[Any]) -> Iterator[Any]:
        """A list of a million files, or of pairs of a file and a label, is read at the speed of `repr`."""
        for start in range(0, len(items), _CHUNK):
            flat = chunk = items[start : start + _CHUNK]
            if (kinds := {*map(type, chunk)}) in ({tuple}, {list}):
                kinds = {*map(type, flat := list(chain.from_iterable(chunk)))}
            if kinds <= _FLAT:
                self._write("" if flat is chunk else f"{type(chunk[0])}{[*map(len, chunk)]}")
                self._flat(flat, kinds)
            else:
                yield from chunk

    def _within(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind in self._views:
            yield self._views[kind](value)
        elif is_a(value, PurePath):
            yield str(value)
        elif is_a(value, type):
            yield from self._class(value)
        elif kind is FunctionType:
            yield from self._function(value)
        elif kind is CodeType:
            yield from (value.co_code, value.co_names, value.co_varnames, value.co_exceptiontable)
            # As a text in code, "." is a separator rather than a folder.
            yield from (f"text {one}" if type(one) is str and not one.strip("./") else one for one in value.co_consts)
        elif is_a(value, ModuleType):
            yield from self._module(value, None)
        elif kind is BuiltinFunctionType or kind is MethodType:
            yield from (value.__name__, value.__self__, getattr(value, "__func__", None))
        elif kind is _MEMOIZED:  # It pickles as its name.
            yield value.__wrapped__
        elif is_a(value, (staticmethod, classmethod, property)):
            yield getattr(value, "__func__", None) or value.fget
        elif kind in (*_SEQUENCES, dict, set, frozenset, MappingProxyType):
            yield kind.__name__
            yield from self._contents(value)
        else:
            yield kind
            with suppress(Exception):  # An object may raise anything when it is asked about itself.
                yield from self._object(value)

    def _contents(self, value: Any) -> Iterator[Any]:
        if is_a(value, (dict, MappingProxyType)):
            base: Any = dict if is_a(value, dict) else MappingProxyType
            yield from chain(self._items(list(base.keys(value))), self._items(list(base.values(value))))
        elif is_a(value, (set, frozenset)):  # Their order differs between processes.
            yield from self._items(sorted(value, key=lambda one: repr(one) if type(one) in _FLAT else digest_of(one)))
        elif is_a(value, _SEQUENCES):
            yield from self._items(list(next(base for base in _SEQUENCES if is_a(value, base)).__iter__(value)))

    def _object(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if is_a(value, Synchronized):
            yield value.value
        elif is_a(value, (SynchronizedArray, ListProxy, DictProxy)):
            yield value.copy() if is_a(value, DictProxy) else value[:]
        elif is_a(value, (*GENERATORS, logging.Logger)) or kind.__module__.partition(".")[0] in _OF_THIS_PROCESS:
            return
        elif is_a(value, io.IOBase) and not is_a(value, (io.BytesIO, io.StringIO)):
            if value.readable():
                self._file(value.name)
        elif is_a(value, np.ndarray) or (is_a(value, torch.Tensor) and is_plain_tensor(value)):
            yield from self._array(value)
        elif is_a(value, torch.Tensor) and value.requires_grad:
            yield value.detach()
        elif hasattr(value, "__dict__") and is_users_module(sys.modules.get(kind.__module__)):
            yield from (value.__getnewargs__() if is_a(value, (int, float, str)) else (), _own(value))
            yield from self._contents(value)
        else:
            self.texts |= paths_in_column(value)
            yield from self._foreign(value)

    def _foreign(self, value: Any) -> Iterator[Any]:
        """What a library's object pickles as leaves out its caches, and has what it keeps in C."""
        kind = type(value)
        try:
            reduced: Any = copyreg.dispatch_table.get(kind, lambda one: one.__reduce_ex__(4))(value)
        except Exception:  # It is a handle, such as HDF5's. Its library's other objects hold addresses.
            package, self.has_handles = kind.__module__.partition(".")[0], True
            yield from self._contents(value)
            yield {name: one for name, one in _own(value).items() if not type(one).__module__.startswith(package)}
            yield [one for name in ("name", "filename") if type(one := getattr(value, name, None)) is str]
            return
        if isinstance(reduced, str):
            yield reduced
            return
        parts = [list(one) if isinstance(one, Iterator) else one for one in reduced]
        if len(parts) > 2 and type(parts[2]) is dict:
            parts[2] = {name: _in_order(one) for name, one in parts[2].items()}
        yield parts

    def _file(self, name: object) -> None:
        if isinstance(name, str | PurePath):
            self._write(str(name))
            self.files.add(os.path.abspath(name))
        else:
            self.has_handles = True

    def _array(self, array: Any) -> Iterator[Any]:
        yield from (str(array.dtype), tuple(array.shape), layout_of(array).strides)
        whole = array
        while isinstance(getattr(whole, "base", None), np.ndarray):
            whole = whole.base
        if isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.mode in ("r", "r+"):
            # It may be larger than the memory. Its file's stamp stands for it.
            self._file(whole.filename)
            yield whole.offset + layout_of(array).first - layout_of(whole).first
        elif isinstance(array, np.ndarray) and (array.dtype.hasobject or array.dtype.kind == "U" or array.dtype.names):
            yield np.asarray(array).reshape(-1).tolist()
        else:
            self._digest.update(np.ascontiguousarray(values_of(array)).reshape(-1).view(np.uint8).data)
            yield None if isinstance(array, np.memmap) else getattr(array, "__dict__", None)

    def _class(self, kind: type) -> Iterator[Any]:
        yield kind.__qualname__
        if not is_users_module(module := sys.modules.get(kind.__module__)) and _is_found_in(module, kind):
            self._library(kind.__module__)
        elif not kind.__flags__ & _IMMUTABLE_TYPE:
            yield kind.__bases__
            yield {name: one for name, one in sorted(vars(kind).items()) if not _UNUSED.fullmatch(name)}

    def _function(self, function: FunctionType) -> Iterator[Any]:
        own, code = function.__globals__, function.__code__
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                yield cell.cell_contents
        yield from (function.__qualname__, function.__defaults__, function.__kwdefaults__, vars(function))
        if not is_users_code(own.get("__name__", ""), code.co_filename):
            self._library(own.get("__name__", ""))
            return
        yield code
        codes = list(codes_in(code))
        names = dict.fromkeys(name for one in codes for name in one.co_names)
        if names.keys() & {"environ", "getenv"}:
            yield [os.environ.get(text) for one in codes for text in one.co_consts if type(text) is str]
        read = _globals_read(codes)
        used = [own[name] for name in (_public(own) if _OWN_DYNAMIC.intersection(read) else read) if name in own]
        for value in (*used, *self._imports(codes, own)):
            if is_a(value, ModuleType):
                yield from self._module(value, None if names.keys() & _DYNAMIC else names)
            else:
                yield value

    def _imports(self, codes: list[CodeType], own: dict[str, Any]) -> Iterator[ModuleType]:
        """The user's modules that a function imports as it runs."""
        for steps in (list(dis.get_instructions(code)) for code in codes):
            steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
            for at in (at for at, step in enumerate(steps) if step.opname == "IMPORT_NAME"):
                with suppress(Exception):
                    level, members = steps[at - 2].argval, steps[at - 1].argval
                    name = importlib.util.resolve_name("." * level + steps[at].argval, own.get("__package__"))
                    spec = importlib.util.find_spec(top := name.partition(".")[0])
                    assert spec is not None
                    if is_users_code(top, spec.origin or next(iter(spec.submodule_search_locations or ()), "")):
                        yield importlib.__import__(name, fromlist=members or ())

    def _module(self, module: ModuleType, names: Iterable[str] | None, outer: tuple[Any, ...] = ()) -> Iterator[Any]:
        """Of the user's module these names, or all."""
        own = vars(module)
        if not is_users_module(module) or (not own.get("__file__") and "__path__" not in own):
            self._library(module.__name__)
            return
        for name in _public(own) if names is None else [name for name in names if name in own]:
            yield name
            if not is_a(own[name], ModuleType):
                yield own[name]
            elif own[name] not in outer:
                yield from self._module(own[name], names, (*outer, module))

    def _library(self, name: str) -> None:
        """By its version, and by the module's text, since the user's own package may be installed."""
        self._write(name)
        if name not in self._libraries:
            self._libraries.add(name)
            self._write(str(getattr(sys.modules.get(name.partition(".")[0]), "__version__", "")))
            if (file := getattr(sys.modules.get(name), "__file__", None) or "").endswith(".py"):
                with suppress(OSError):
                    self._digest.update(Path(file).read_bytes())


def digest_of(value: Any) -> str:
    return str(Identity().add(value))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from codes_in(inner)


def _globals_read(codes: list[CodeType]) -> list[str]:
    """`self.transform` does not read a global named `transform`."""
    steps = (step for code in codes for step in dis.get_instructions(code) if step.opcode in dis.hasname)
    return [step.argval for step in steps if "ATTR" not in step.opname and "METHOD" not in step.opname]


def _own(value: Any) -> dict[str, Any]:
    return {name: one for _, name, one in attributes(value) if one is not ABSENT}


def _in_order(value: Any) -> Any:
    """A library may fill a table of its methods from a set, whose order differs between processes."""
    is_table = type(value) is dict and all(type(key) is str and type(one) is MethodType for key, one in value.items())
    return dict(sorted(value.items())) if is_table else value


def _public(own: dict[str, Any]) -> list[str]:
    return [name for name in own if not name.startswith("__")]


def _is_found_in(module: ModuleType | None, kind: type) -> bool:
    """A class that `namedtuple` or `make_dataclass` made for the user may bear a library's name."""
    return "<locals>" in kind.__qualname__ or hasattr(module, kind.__qualname__.partition(".")[0])
