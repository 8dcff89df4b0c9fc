"""What both sides know of a `LightningDataModule`. Lightning is never imported, and both its packages are known."""

from typing import Any

STAGES = "$stages"  # A parameter: the stages to call `setup` for, in turn. The last one's loaders are served.
LOADERS: dict[str | None, tuple[str, ...]] = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
    None: ("train", "val"),
}


def data_module_base(kind: object) -> type | None:
    """Lightning's own class, for one that derives from it."""
    bases = kind.__mro__ if isinstance(kind, type) else ()
    return next((base for base in reversed(bases) if base.__name__ == "LightningDataModule"), None)


def is_data_module(value: object) -> bool:
    return data_module_base(type(value)) is not None


def has_hook(module: Any, name: str) -> bool:
    return name in vars(module) or getattr(type(module), name) is not getattr(data_module_base(type(module)), name)
