"""`batchwire.register` lets a class of the user's own cross the wire."""

import collections
import dataclasses
import enum
import subprocess
import sys
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch

from batchwire import DataError, SettingsError, register
from batchwire.wire.codec import decode, registration
from batchwire.wire.codec.fields import flatten
from batchwire_server.ipc.registrations import dumps_with_registrations
from tests.support import assert_same
from tests.support.codec import batch_of, built, frame_bytes, reader_of, round_trip, sent, with_types


@pytest.fixture(autouse=True)
def _own_registrations(monkeypatch):
    monkeypatch.setattr(decode, "_warned", set())
    before = [(table, dict(table)) for table in (registration.BY_CLASS, registration.BY_NAME)]
    forget()
    yield
    forget()
    for table, entries in before:
        table.update(entries)


def forget():
    registration.BY_CLASS.clear()
    registration.BY_NAME.clear()


class NestedTensor:
    made = 0

    def __init__(self, tensors, mask):
        self.tensors, self.mask = tensors, mask
        NestedTensor.made += 1

    def decompose(self):
        return self.tensors, self.mask


def test_an_object_travels_as_its_attributes_with_no_call_of_init():
    assert register(NestedTensor) is NestedTensor
    batch, made = NestedTensor(torch.rand(2, 3), [torch.ones(2), None]), NestedTensor.made
    got = with_types(batch)
    assert (type(got), NestedTensor.made) == (NestedTensor, made)
    assert_same(got.decompose(), batch.decompose())
    assert with_types(batch, "meta").mask[0].is_meta


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    name: str
    size: int = 1


class Slotted:
    __slots__ = ("__hidden", "unset")

    def __init__(self):
        self.__hidden = 1

    def __repr__(self):
        return f"{self.__hidden} {hasattr(self, 'unset')}"


class Point(NamedTuple):
    x: int
    y: int


class Labelled(Point):
    pass


class Colour(enum.Enum):
    RED = (1, "red")


class Access(enum.IntFlag):
    READ, WRITE = 1, 2


class Split(enum.StrEnum):
    TRAIN = "train"


def extending(base, *arguments):
    value = type("Extended", (base,), {})(*arguments)
    value.note = "kept"
    return value


@pytest.mark.parametrize(
    "value",
    [
        *[Frozen("a"), Slotted(), Point(1, 2), Labelled(1, 2), Colour.RED, Access.READ | Access.WRITE, Split.TRAIN],
        *[extending(base, {1: 2, 0: 3}) for base in (dict, collections.OrderedDict, collections.Counter)],
        *[extending(base, [1, 2]) for base in (list, tuple, set, frozenset, bytes, collections.UserList)],
        *[extending(base, 3) for base in (str, int, float)],
        extending(types.SimpleNamespace),
        np.arange(3).view(type("Signal", (np.ndarray,), {})),
    ],
    ids=lambda value: type(value).__mro__[1].__name__,
)
def test_every_sort_of_class(value):
    register(type(value))
    (got,) = with_types([value])
    assert (type(got), repr(got)) == (type(value), repr(value))
    assert getattr(got, "__dict__", None) == getattr(value, "__dict__", None)


def test_a_dict_that_is_its_own_attributes_stays_so():
    @register
    class Bunch(dict):
        def __init__(self, **entries):
            super().__init__(entries)
            self.__dict__ = self

    got = with_types(Bunch(a=1))
    got.b = 2
    assert (got.a, got) == (1, {"a": 1, "b": 2})


def test_functions_as_arguments_and_in_a_decorator():
    register(collections.deque, list, collections.deque)

    @register(flatten=lambda one: one.rows, unflatten=lambda rows: Table(rows))
    class Table:
        def __init__(self, rows):
            self.rows, self.handle = rows, object()

    got = with_types(Table(collections.deque([torch.ones(2)])), "meta")
    assert (type(got), type(got.rows), got.rows[0].is_meta) == (Table, collections.deque, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((collections.deque,), r"not in its attributes.*register\(deque, flatten=\.\.\., unflatten=\.\.\.\)"),
        ((NestedTensor, vars), "two functions"),
        ((Frozen("a"),), "takes a class"),
        ((dict,), "holds it as it is"),
        ((torch.Tensor,), "holds it as it is"),
    ],
)
def test_a_wrong_registration_is_refused_at_once(arguments, message):
    with pytest.raises(SettingsError, match=message):
        register(*arguments)


def test_a_failing_unflatten_is_named():
    register(NestedTensor, vars, lambda parts: NestedTensor(**parts, extra=1))
    with pytest.raises(DataError, match=r"unflatten of .*NestedTensor raised TypeError"):
        with_types(NestedTensor(1, 2))


class Movable:
    def __init__(self):
        self.tokens, self.lengths, self.calls = torch.ones(2, dtype=torch.bfloat16), torch.tensor(2), []

    def to(self, device):
        self.tokens = self.tokens.to(device)
        self.calls.append("to")

    def pin_memory(self):
        self.calls.append("pin_memory")
        return self


def test_a_class_moves_and_pins_itself_where_it_can(monkeypatch):
    register(Movable)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    assert_same(vars(with_types(Movable())), vars(Movable()))
    assert with_types(Movable(), pin=True).calls == ["pin_memory"]
    moved = with_types({"x": Movable()}, "meta", pin=True)["x"]
    assert (moved.calls, moved.tokens.is_meta, moved.lengths.item()) == (["to"], True, 2)


def test_a_failure_in_a_classs_own_to_is_raised_as_it_is(monkeypatch):
    register(Movable)
    monkeypatch.setattr(Movable, "to", lambda self, device: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        with_types(Movable(), "meta")


def test_tensors_move_where_only_the_servers_class_has_a_to():
    register(Movable)
    message = sent(Movable())
    register(type("Movable", (), {"__module__": __name__}))
    placed = decode.Placed(decode.decode_arrays(message), decode.Placement(torch.device("meta"), False))
    assert decode.build_batch(message, placed).tokens.is_meta


def test_a_tensor_subclass_warns_once_until_it_is_registered(caplog):
    class Measured(torch.Tensor):
        pass

    value = torch.ones(2).as_subclass(Measured)
    assert type(with_types(value)) is torch.Tensor
    value.unit, value.scale = "mm", torch.tensor(3)
    with pytest.warns(UserWarning, match=r"attributes \(unit, scale\).*batchwire\.register\(Measured\)") as caught:
        assert_same([with_types(value), with_types(value)], [torch.ones(2)] * 2)
    assert len(caught) == caplog.text.count("register(Measured)") == 1
    register(Measured)
    got = with_types(value, "meta")
    assert (type(got), got.unit, got.is_meta, got.scale.is_meta) == (Measured, "mm", True, True)


@pytest.mark.parametrize("value", [NestedTensor(1, 2), Colour.RED])
def test_each_side_shows_the_line_that_it_lacks(value):
    line = rf"batchwire\.register\({type(value).__name__}\)"
    with pytest.raises(DataError, match=rf"batch\[0\] is a .*{line} to a module that the server loads"):
        sent([value])
    register(type(value))
    message = sent([value])
    forget()
    with pytest.raises(SettingsError, match=rf"trainer has not registered(.|\n)*{line}"):
        built(message)


def test_a_stand_in_for_a_class_that_only_the_trainer_registered_warns():
    message = sent(Frozen("a"))
    register(Frozen)
    with pytest.warns(UserWarning, match="registered on this trainer but not on the server"):
        assert built(message).name == "a"


@pytest.mark.parametrize(
    ("value", "trainers", "functions"),
    [
        (Point(1, 2), collections.namedtuple("Point", "y x"), ()),
        (Point(1, 2), Point, (tuple, Point._make)),
        (Frozen("a"), dataclasses.make_dataclass("Frozen", ["name", "size", "more"]), ()),
        (Frozen("a"), type("Frozen", (list,), {}), ()),
        (Split.TRAIN, enum.Enum("Split", "TRAIN"), ()),
    ],
    ids=["order", "functions", "field", "base", "member"],
)
def test_a_class_that_differs_on_the_trainer_is_refused(value, trainers, functions):
    register(type(value))
    message = sent(value)
    forget()
    register(trainers, *functions)
    with pytest.raises(SettingsError, match="The trainer's"):
        built(message)


def test_a_class_is_matched_in_any_module_and_may_be_defined_again():
    message = sent(register(type("Sample", (), {"__module__": "app"}))())
    with pytest.raises(SettingsError, match=r"other\.Sample cannot be registered, because app\.Sample is"):
        register(type("Sample", (), {"__module__": "other"}))
    forget()
    first, second = (register(type("Sample", (), {"__module__": "__main__"})) for _ in range(2))
    assert type(built(message)) is type(with_types(first())) is second


def test_registering_changes_nothing_for_a_released_client_or_fingerprint():
    batch = [Frozen("a"), Point(1, 2), Split.TRAIN, extending(dict, {1: 2})]
    before = frame_bytes(batch), list(flatten([*batch, other := NestedTensor(1, 2)], typed=False))
    for value in *batch, other:
        register(type(value))
    assert (frame_bytes(batch), list(flatten([*batch, other], typed=False))) == before
    assert list(flatten(other)) == [("tensors", 1), ("mask", 2)]
    with pytest.raises(DataError, match="Upgrade batchwire on the trainer"):
        round_trip(other)


def test_registrations_go_along_with_a_copied_object():
    @register
    class Copied:
        def __init__(self):
            self.rows = collections.deque([1])

    register(collections.deque, list, collections.deque)
    register(type("Uncopyable", (), {"stream": (one for one in ())}))
    program = """
import pickle, sys
from batchwire.wire.codec.encode import encode_batch
value = pickle.load(sys.stdin.buffer)
sys.stdout.buffer.write(b"".join(encode_batch(value, {"step": 0, "consumed": 1}, ["types"])))
"""
    copy = dumps_with_registrations(Copied())
    done = subprocess.run([sys.executable, "-c", program], input=copy, capture_output=True, check=True)
    got = batch_of(reader_of(done.stdout).read())
    assert (type(got), got.rows) == (Copied, collections.deque([1]))
