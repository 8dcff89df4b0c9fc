"""MONAI's `MetaTensor`, and the enums that it uses as keys and values."""

import enum
from typing import Any, ClassVar

import torch

from batchwire.errors import SettingsError
from batchwire.wire.codec.types.kind import ITSELF, Fields, Kind, Parts, load
from batchwire.wire.codec.types.objects import CONTENTS, TensorSubclass

_ENUMS = "monai.utils.enums"
_HISTORIES = ("_applied_operations", "_pending_operations")


class MetaTensor(TensorSubclass):
    """A `MetaTensor`. Only its values move to a device, as with its own `to`."""

    tag = "MetaTensor"
    classes: ClassVar = {"MetaTensor": "monai.data"}

    def parts(self, value: Any) -> Parts:
        return {name: _without_ids(part) if name in _HISTORIES else part for name, part in super().parts(value).items()}

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        details = {name.lstrip("_"): part for name, part in self.parts(value).items() if name != CONTENTS}
        if isinstance(meta := details.get("meta"), dict):
            # Sorted, since MONAI's collation takes the keys from a set.
            details["meta"] = {key: meta[key] for key in sorted(meta, key=str) if key != "affine"}
            return {ITSELF: value, "affine": meta.get("affine")}, details
        return {ITSELF: value}, details

    def is_optional(self, cls: type, part: str) -> bool:
        return part in ("_meta", *_HISTORIES) or super().is_optional(cls, part)

    def stays_on_cpu(self, part: str) -> bool:
        return part != CONTENTS


def _without_ids(history: Any) -> Any:
    """An operation names its transform by `id()`, and `inverse` refuses any other object.

    The trainer's transforms are other objects, so the ids become the wildcard that MONAI's own caches write.
    """
    if type(history) in (list, tuple):
        return type(history)(map(_without_ids, history))
    if type(history) is not dict:
        return history
    return {key: "none" if key == "id" and "class" in history else _without_ids(one) for key, one in history.items()}


class MonaiEnum(Kind):
    """A member of one of MONAI's enums of text. A trainer without that enum gets the text, which is equal to it."""

    tag = "monai-enum"
    classes: ClassVar = {"str": "builtins"}
    extensible = means_more = False

    def matches(self, cls: type) -> bool:
        return cls.__module__ == _ENUMS and issubclass(cls, enum.Enum) and issubclass(cls, str)

    def class_of(self, value: Any) -> type:
        return str

    def parts(self, value: Any) -> Parts:
        return {"enum": type(value).__name__, "value": value.value}

    def build(self, cls: Any, parts: Parts, device: torch.device) -> Any:
        try:
            members = load(_ENUMS, parts["enum"])
            return members(parts["value"]) if self.matches(members) else parts["value"]
        except (SettingsError, ValueError):
            return parts["value"]

    def fields(self, value: Any) -> tuple[Fields, Fields]:
        return {ITSELF: value.value}, {}
