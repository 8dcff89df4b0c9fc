"""The standard image recipe beside its peers: a first epoch, and later ones from the cache."""

import math
from dataclasses import replace

from tests.benchmarks import photos
from tests.benchmarks.race import BATCHWIRE, CACHED, DATALOADER, FILLING, SPDL, TF_DATA, Lane, Race, describe
from tests.benchmarks.results import CPUS, Result, number, ratio, spread
from tests.benchmarks.workloads import workload

_LENGTH = 2  # Of a turn, against the usual one: a core makes only a few batches a second.
_MOST_IMAGES = 1500  # That one core decodes in a second, with room to spare.
_TORCHVISION = replace(DATALOADER, label="torchvision", target="vision:Torchvision")


def _race(title, entrants, options):
    """Decoding is bound by the CPU, so no count of workers below the cores' is tried."""
    photos.folder()
    workers = [count for count in options.workers if count >= min(CPUS, max(options.workers))]
    result = Result(title, ["loader", "best setting", "images/s", "all processes, CPU ms/batch"])
    with Race(result, "imagenet", entrants, replace(options, workers=workers)) as race:
        race.tune(_LENGTH * options.seconds)
        if plain := race.lanes.get("tf-data"):
            race.add(Lane("tf-antialiased", "tf.data, antialiased", plain.child, {**plain.setting, "antialias": True}))
        race.run(_LENGTH * options.seconds)
    for lane in sorted(race.lanes.values(), key=lambda lane: -lane.median()):
        rate = spread(lane.values(), workload("imagenet").batch_size)
        result.rows.append([lane.label, describe(lane.setting), rate, number(1000 * lane.median("total_cpu"))])
    return result, race


def imagenet(options):
    count = math.ceil(_MOST_IMAGES * CPUS * (_LENGTH * options.seconds + 1))
    photos.folder(count)  # Now: a new link changes its file's status, and the cache would then decode it again.
    entrants = [
        replace(BATCHWIRE, arguments={"source": "photos"}),
        replace(FILLING, arguments={"count": count}),
        replace(CACHED, arguments={"source": "photos_cached"}),
        _TORCHVISION,
        replace(SPDL, target="spdl:Decoding"),
        replace(TF_DATA, label="tf.data, not antialiased", target="tf_data:TfData"),
    ]
    result, race = _race("JPEG files, with a random resized crop to 224 and a flip", entrants, options)
    peers = [lane for key, lane in race.lanes.items() if not key.startswith("batchwire")]
    antialiasing = [lane for lane in peers if lane.setting.get("antialias", True)]
    for key, what, lanes, bound in [
        (BATCHWIRE.key, "first epoch, against the fastest peer", peers, 1.1),
        (BATCHWIRE.key, "first epoch, against the fastest peer that antialiases", antialiasing, None),
        (FILLING.key, "first epoch while the cache fills, against the fastest peer", peers, 1.1),
    ]:
        if best := max(lanes, key=Lane.median, default=None):
            result.target(what, ratio(race.median(key), best.median()), "at least", bound, peer=best.label)
    later = ratio(race.median(CACHED.key), race.median(_TORCHVISION.key))
    result.target("later epochs from the cache, against torchvision with workers", later, "at least", 4)
    return result


def imagenet_user(options):
    entrants = [
        replace(CACHED, arguments={"source": "user_cached"}),
        replace(_TORCHVISION, label="DataLoader", arguments={"decoders": ["decode_jpeg"]}),
    ]
    result, race = _race("The same, through a user's Dataset and transform, with `cache=True`", entrants, options)
    later = ratio(race.median(CACHED.key), race.median(DATALOADER.key))
    result.target("later epochs, against DataLoader with workers", later, "at least", 3)
    return result
