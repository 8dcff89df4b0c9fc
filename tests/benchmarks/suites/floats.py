"""Normalised float32 batches in the palette encoding: what it gains on a slow link, and what it costs the workers."""

import statistics
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice

from batchwire import RemoteLoader
from tests.benchmarks import photos
from tests.benchmarks.processes import cpu_seconds, settle
from tests.benchmarks.race import BATCHWIRE, RAW, Race, describe
from tests.benchmarks.relay import GIGABIT
from tests.benchmarks.results import Result, Skipped, ratio, require, spread
from tests.benchmarks.servers import serving, target
from tests.benchmarks.workloads import SIDE, Images

_BYTE_BATCH = Images.batch_size * 3 * SIDE * SIDE  # What the bare socket sends at a time.
_FLOAT_BATCH = 4 * _BYTE_BATCH
_WARM_BATCHES = 2


def floats(options):
    title = "Normalised float32 batches of 38.5 MB through a relay at 1 Gbit/s"
    result = Result(title, ["loader", "setting", "MB/s of float32", "batches before the encoding turned on"])
    entrants = [replace(BATCHWIRE, target="remote:Choosing"), replace(RAW, arguments={"name": "ready"})]
    workers = [min(2, max(options.workers))]
    with Race(result, "normalised", entrants, replace(options, workers=workers)) as race:
        race.tune(options.seconds, link={"bytes_per_second": GIGABIT})
        race.run(2 * options.seconds, min(options.rounds, 3))
    rates = {}
    for lane in race.lanes.values():
        size = _BYTE_BATCH if lane.key == RAW.key else _FLOAT_BATCH
        before = "" if lane.key == RAW.key else ", ".join(map(str, lane.values("raw_batches")))
        result.rows.append([lane.label, describe(lane.setting), spread(lane.values(), size / 1e6), before])
        rates[lane.key] = size * lane.median()
    gain = ratio(rates.get(BATCHWIRE.key), rates.get(RAW.key))
    result.target("against what the link carries raw", gain, "at least", 3.5)
    return result


def _cost(server, palette, seed, count):
    """The CPU seconds for each of `count` batches, and their digests.

    The one worker is the bottleneck, so between two arrivals it has made one batch.
    """
    http, *workers = server.family()
    options = {"batch_size": Images.batch_size, "shuffle": True, "seed": seed, "palette": palette, "retry_for": 0}
    with RemoteLoader(server.url, "user_floats", **options) as loader:
        digests, looks = [], []
        for batch in islice(loader, _WARM_BATCHES + count):
            looks.append({"worker": cpu_seconds(workers), "http": cpu_seconds([http])})
            digests.append([zlib.crc32(field.numpy()) for field in batch])
        encoded = loader.stats().palette_batches
    require(encoded == palette * len(digests), f"With palette={palette}, {encoded} of {len(digests)} were encoded.")
    return {part: (looks[-1][part] - looks[-1 - count][part]) / count for part in looks[0]}, digests


def floats_cpu(options):
    """Two servers make the same batches at the same time, so that the machine's drift touches both alike."""
    if find_spec("torchvision") is None:
        raise Skipped("torchvision is not installed; make bench installs it")
    count = min(max(1, round(12 * options.seconds)), photos.EPOCH // Images.batch_size // 2)
    costs = {False: [], True: []}
    photos.folder()
    with serving(*[[*target("user_floats"), "--workers", 1]] * 2) as servers, ThreadPoolExecutor(2) as pool:
        for seed in range(min(options.rounds, 4)):
            pairs = zip(servers[::-1] if seed % 2 else servers, costs, strict=True)
            jobs = [pool.submit(_cost, server, palette, seed, count) for server, palette in pairs]
            (raw, expected), (encoded, got) = (job.result() for job in jobs)
            require(got == expected, "The encoding changed a batch.")
            costs[False].append(raw)
            costs[True].append(encoded)
            settle([process for server in servers for process in server.family()])
    columns = ["`palette`", "worker, CPU ms/batch", "HTTP process, CPU ms/batch"]
    result = Result("torchvision's pipeline with `ToTensor` and `Normalize`", columns, figures={"cpu_seconds": costs})
    for palette, values in costs.items():
        result.rows.append([str(palette), *(spread([one[part] for one in values], 1000) for part in values[0])])
    added = statistics.median(on["worker"] / off["worker"] - 1 for off, on in zip(*costs.values(), strict=True))
    result.target("worker CPU that the encoding adds", added, "at most", 0.1, "{:.1%}")
    return result
