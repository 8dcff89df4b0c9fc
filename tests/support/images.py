"""Image files of every kind that is read, made from noise, in which any shift or turn shows."""

import io

import numpy as np
from PIL import Image


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="JPEG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def of_every_kind(width=83, height=61):
    """The bytes of files, by name."""
    image = noise(width, height)
    return {
        **{f"turned-{turn}.jpg": encoded(image, orientation=turn) for turn in range(1, 9)},
        **{f"chroma-{kind}.jpg": encoded(image, subsampling=kind) for kind in (0, 1)},
        "progressive.jpg": encoded(image, progressive=True),
        "restarts.jpg": encoded(image, restart_marker_blocks=3),
        "thumbnail.jpg": encoded(image, comment=encoded(noise(width, height, 1), quality=1)[:1000]),
        "grey.jpg": encoded(image.convert("L"), orientation=3),
        "cmyk.jpg": encoded(image.convert("CMYK"), orientation=6),
        "turned.png": encoded(image, "PNG", orientation=7),
        "turned.tif": encoded(image, "TIFF", orientation=8),
        "palette.gif": encoded(image, "GIF"),
        "lossy.webp": encoded(image, "WEBP"),
    }
