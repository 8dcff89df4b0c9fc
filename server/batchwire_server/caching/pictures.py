"""Pillow's images, taken apart and put together. Their own pickling drops the format, the palette's alpha and more."""

from typing import Any, NoReturn

from PIL import Image

from batchwire_server.caching.arrays import Unkeepable
from batchwire_server.faults import Uncacheable

# What an image holds of its pixels and of its open file.
_LEFT_OUT = {"im", "_im", "pyaccess", "fp", "_fp", "map", "_decoder", "draft"}


def take_apart(image: Image.Image) -> tuple[bytes, tuple[Any, ...], dict[str, Any]]:
    """Its pixels, the arguments of `put_together` that follow those, and its attributes. This decodes its file."""
    could_draft = is_undecoded_jpeg(image)
    pixels, palette = image.tobytes(), None
    if image.mode in ("P", "PA") and image.palette is not None:
        palette = (mode := image.im.getpalettemode()), image.im.getpalette(mode, mode)
    inks = [ink for ink, count in enumerate(image.histogram()) if ink and count] if image.mode == "1" else []
    if len(inks) > 1:
        raise Unkeepable("an image of mode 1 that was drawn with several values")
    state = {name: value for name, value in vars(image).items() if name not in _LEFT_OUT}
    state |= {name: None for name in ("fp", "_fp", "map", "pyaccess") if name in vars(image)} | {"readonly": 0}
    if "_readonly" in state:  # In later versions, `readonly` is a property.
        state["_readonly"] = state.pop("readonly")
    if could_draft:
        state["draft"] = _refuse_draft
    return pixels, (type(image), image.mode, image.size, palette, inks), state


def is_undecoded_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO") and (bool(getattr(image, "tile", None)) or "draft" in vars(image))


def put_together(
    pixels: Any, kind: type[Image.Image], mode: str, size: tuple[int, int], palette: Any, inks: list[int]
) -> Image.Image:
    plain = Image.new(mode, size, None)
    if len(pixels):
        plain.frombytes(pixels)
    if palette is not None:
        plain.putpalette(palette[1], palette[0])
        plain.load()
    if inks and inks != [255]:  # Any value but 0 is white, and a mask is often drawn with 1.
        plain.paste(inks[0], mask=plain.copy())
    image = object.__new__(kind)
    image.im = plain.im
    return image


def set_attributes(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)


def _refuse_draft(*_: Any, **__: Any) -> NoReturn:
    raise Uncacheable(
        "The transform calls draft() or thumbnail() on a JPEG that the dataset has only opened. That decodes it at "
        "a smaller size, and cache=True has kept it whole. Make the call in the dataset, or call load() there."
    )
