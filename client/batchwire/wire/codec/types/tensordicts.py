"""tensordict's containers. Each arrives with the `device` that its own `to` would have given it."""

from typing import Any, ClassVar

import torch

from batchwire.wire.codec.registration import BY_CLASS
from batchwire.wire.codec.types.kind import ITSELF, Fields, Kind, Parts, listed, load


def _shape(value: Any) -> Parts:
    names = list(value.names)
    names = names if any(name is not None for name in names) else []
    return {"batch_size": list(value.batch_size), "names": names, "has_device": value.device is not None}


def _options(parts: Parts, device: torch.device) -> Parts:
    has_device = parts["has_device"] or device.type != "cpu"
    return {
        "batch_size": listed(parts["batch_size"]),
        "names": listed(parts["names"]) or None,
        "device": device if has_device else None,
    }


class TensorDict(Kind):
    """A `TensorDict`. The library's views and files on disk arrive as one too."""

    tag = "TensorDict"
    classes: ClassVar = dict.fromkeys(("TensorDict", "TensorDictBase"), "tensordict")
    subclasses = "warn"

    def parts(self, value: Any) -> Parts:
        parts = {"entries": dict(value.items()), **_shape(value), "is_locked": bool(value.is_locked)}
        if type(value) in BY_CLASS:  # The private ones are the library's.
            parts["attributes"] = {name: one for name, one in vars(value).items() if not name.startswith("_")}
        return parts

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        plain = load("tensordict", "TensorDict")
        built = object.__new__(cls if issubclass(cls, plain) else plain)
        plain.__init__(built, dict(parts["entries"]), non_blocking=False, **_options(parts, device))
        vars(built).update(parts.get("attributes", {}))
        return built.lock_() if parts["is_locked"] else built

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        return dict(value.items()), {"batch_size": list(value.batch_size), "names": _shape(value)["names"]}


class LazyStack(Kind):
    """A lazy stack, whose members may differ in their keys and shapes."""

    tag = "lazy-stack"
    classes: ClassVar = dict.fromkeys(("LazyStackedTensorDict", "NonTensorStack"), "tensordict")
    subclasses = "warn"
    extensible = False

    def parts(self, value: Any) -> Parts:
        return {"members": list(value.tensordicts), "dim": value.stack_dim, "name": value.names[value.stack_dim]}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        return cls(*listed(parts["members"]), stack_dim=parts["dim"], stack_dim_name=parts["name"])

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        if type(value).__name__ == "NonTensorStack":
            return {ITSELF: value.tolist()}, {}
        return dict(enumerate(value.tensordicts)), {"stack_dim": value.stack_dim}


class NonTensor(Kind):
    """An entry that is not a tensor."""

    tag = "non-tensor"
    classes: ClassVar = dict.fromkeys(("NonTensorData", "MetaData"), "tensordict")
    subclasses = "base"
    extensible = False

    def parts(self, value: Any) -> Parts:
        return {"data": value.data, **_shape(value)}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        return cls(parts["data"], **_options(parts, device))

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        return {ITSELF: value.data}, {}

    def stays_on_cpu(self, part: str) -> bool:
        return True


class Unbatched(Kind):
    """A tensor entry that need not have its holder's batch size."""

    tag = "unbatched"
    classes: ClassVar = {"UnbatchedTensor": "tensordict"}
    extensible = False

    def parts(self, value: Any) -> Parts:
        return {"data": vars(value).get("_data", value.data)}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        return cls(parts["data"])

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        return {ITSELF: self.parts(value)["data"]}, {}


class TensorClass(Kind):
    """A tensorclass, which is always the user's own, and so must be registered."""

    tag = "tensorclass"

    def matches(self, cls: type) -> bool:
        return getattr(cls, "_is_tensorclass", False) is True

    def parts(self, value: Any) -> Parts:
        return {"tensors": value._tensordict, "others": dict(value._non_tensordict)}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        return cls.from_tensordict(parts["tensors"], parts["others"])

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        return {ITSELF: value._tensordict, **value._non_tensordict}, {}

    def stays_on_cpu(self, part: str) -> bool:
        return part == "others"
