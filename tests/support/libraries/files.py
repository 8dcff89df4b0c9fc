"""Small synthetic files in the formats that the pipelines read."""

import json

import av
import h5py
import lmdb
import nibabel
import numpy as np
import soundfile
from PIL import Image

from tests.support.libraries import CLASSES, SAMPLES

VOLUMES = 7
VOLUME_SHAPE = (16, 14, 12)
VOLUME_AFFINE = np.array([[-1.5, 0, 0, 20], [0, 1.5, 0, -10], [0, 0, 2, 5], [0, 0, 0, 1]])


def write_all(root):
    for write in (photos, voc, volumes, arrays, records, speech, clips):
        (folder := root / write.__name__).mkdir()
        write(folder, np.random.default_rng(0))


def _photo(rng, height, width):
    return Image.fromarray(rng.integers(0, 256, (height // 4, width // 4, 3), np.uint8)).resize((width, height))


def photos(folder, rng):
    """A folder a class, of JPEGs in several sizes."""
    for index in range(SAMPLES):
        (own := folder / CLASSES[index % 2]).mkdir(exist_ok=True)
        _photo(rng, 40 + index, 56 - index).save(own / f"{index:02}.jpg")


def voc(folder, rng):
    """Pascal VOC's layout, with one to three objects an image. `boxes.json` repeats the boxes."""
    root = folder / "VOCdevkit/VOC2012"
    for part in ("JPEGImages", "SegmentationClass", "Annotations", "ImageSets/Main", "ImageSets/Segmentation"):
        (root / part).mkdir(parents=True)
    found = {}
    for index in range(SAMPLES):
        name, height, width = f"{index:02}", 48 + index, 64 - index
        corners = rng.integers(2, 24, (1 + index % 3, 2))
        found[name] = boxes = np.hstack([corners, corners + rng.integers(10, 22, corners.shape)]).tolist()
        mask, objects = np.zeros((height, width), np.uint8), ""
        for number, box in enumerate(boxes, 1):
            mask[box[1] : box[3], box[0] : box[2]] = number
            sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
            objects += f"<object><name>{['cat', 'dog'][number % 2]}</name><bndbox>{sides}</bndbox></object>"
        _photo(rng, height, width).save(root / f"JPEGImages/{name}.jpg")
        indexed = Image.fromarray(mask)
        indexed.putpalette(rng.bytes(3 * 256))
        indexed.save(root / f"SegmentationClass/{name}.png")
        (root / f"Annotations/{name}.xml").write_text(f"<annotation>{objects}</annotation>")
    for task in ("Main", "Segmentation"):
        (root / f"ImageSets/{task}/train.txt").write_text("\n".join(found))
    (folder / "boxes.json").write_text(json.dumps(found))


def volumes(folder, rng):
    """NIfTI scans and their labels, stored right to left with voxels of 1.5 x 1.5 x 2 mm."""
    for index in range(VOLUMES):
        label = np.zeros(VOLUME_SHAPE, np.uint8)
        label[2 + index : 8 + index, 4:10, 3:9] = 1
        image = rng.uniform(0, 100, VOLUME_SHAPE).astype(np.float32) + 60 * label
        nibabel.save(nibabel.Nifti1Image(image, VOLUME_AFFINE), folder / f"image{index}.nii.gz")
        nibabel.save(nibabel.Nifti1Image(label, VOLUME_AFFINE), folder / f"label{index}.nii.gz")


def arrays(folder, rng):
    for name in ("lazy.h5", "shared.h5"):
        with h5py.File(folder / name, "w") as file:
            file.create_dataset("x", data=rng.random((SAMPLES, 6, 5), np.float32), chunks=(1, 6, 5), compression="gzip")
            file["y"] = np.arange(SAMPLES) % 3


def records(folder, rng):
    with lmdb.open(str(folder), map_size=2**22) as database, database.begin(write=True) as transaction:
        for index in range(SAMPLES):
            transaction.put(b"%08d" % index, rng.bytes(3 * 8 * 8))


def speech(folder, rng):
    for index in range(SAMPLES):
        soundfile.write(folder / f"{index:02}.flac", rng.uniform(-0.5, 0.5, 800 + 90 * index), 16_000)


def clips(folder, rng):
    for index in range(SAMPLES):
        with av.open(str(folder / f"{index:02}.mp4"), "w") as container:
            stream = container.add_stream("mpeg4", rate=8, width=32, height=24, pix_fmt="yuv420p")
            for _ in range(8):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.array(_photo(rng, 24, 32)), format="rgb24")))
            container.mux(stream.encode())
