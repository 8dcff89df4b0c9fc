"""What trainers see: the wait between steps, a crowd on one server, memory over a long run, and a GPU's idle time."""

import statistics
from dataclasses import replace

from tests.benchmarks.child import Child
from tests.benchmarks.race import BATCHWIRE, DATALOADER, Race, describe
from tests.benchmarks.results import Result, Skipped, number, ratio, spread
from tests.benchmarks.servers import serving, target
from tests.benchmarks.workloads import workload

_STEP_SECONDS = 0.02
_DEVICE_STEP_SECONDS = 0.05  # Several times what a batch of `large` takes to make, so that loading can hide behind it.
_CROWD = 32
_RUNS = 10


def steps(options):
    data = workload("tokenize")
    result = Result("`tokenize` with 20 ms steps", ["loader", "best setting", "time waiting for data, %"])
    # The step sleeps, as a trainer does while its GPU works. A turn lasts an epoch, so it holds one boundary.
    epoch_seconds = _STEP_SECONDS * (len(data) // data.batch_size + 1)
    with Race(result, "tokenize", [BATCHWIRE, DATALOADER], options) as race:
        race.tune(options.seconds)
        for lane in race.lanes.values():
            lane.load = ["sleep", _STEP_SECONDS]
        race.run(options.seconds if options.quick else epoch_seconds, min(options.rounds, 3))
    for lane in race.lanes.values():
        result.rows.append([lane.label, describe(lane.setting), spread(lane.values("wait_share"), 100)])
    share = race.median("batchwire", "wait_share")
    result.target("time waiting for data, epoch boundaries included", share, "at most", 0.01, "{:.2%}")
    return result


def crowd(options):
    alone, together = [], []
    with Child("users:Crowd") as trainers, serving(target("pad_file")) as (server,):
        for _ in range(min(options.rounds, 3)):
            alone += trainers.call("run", url=server.url, count=1, seconds=options.seconds)
            together.append(trainers.call("run", url=server.url, count=_CROWD, seconds=4 * options.seconds))
    totals, slowest, fastest = ([pick(rates) for rates in together] for pick in (sum, min, max))
    result = Result(
        f"{_CROWD} trainers at once on `pad`",
        ["trainers", "batches/s in all", "the slowest", "the fastest"],
        [["1", spread(alone), "", ""], [str(_CROWD), spread(totals), spread(slowest), spread(fastest)]],
        {"alone": alone, "together": together},
    )
    share = statistics.median(totals) / statistics.median(alone)
    result.target("total against one alone", share, "at least", 0.8, "{:.0%}")
    # A trainer that got nothing counts as having got one batch, which keeps the ratio finite.
    gaps = [high / max(low, 1 / (4 * options.seconds)) for low, high in zip(slowest, fastest, strict=True)]
    result.target("fastest against slowest", statistics.median(gaps), "at most", 1.5)
    return result


def memory(options):
    """A usual run is as long as all of a contender's turns, and is split between small and large batches."""
    sources = ["pad_file", "large"]
    with Child("users:LongRun") as trainer, serving([*target(sources[0]), *target(sources[1])]) as (server,):
        trainer.call("open", url=server.url, pid=server.process.pid)
        runs = [trainer.call("run", seconds=options.rounds * options.seconds) for _ in range(_RUNS)]
    columns = ["MB", "after one run", "after five", "after ten", "the most"]
    result = Result("Memory over ten runs of `pad` and `large`", columns, figures={"runs": runs})
    for side in ("server", "trainer"):
        sizes = [run[side] for run in runs]
        result.rows.append([side, *map(number, (sizes[0], sizes[4], sizes[-1], max(sizes)))])
        # Buffers come and go between any two looks, so each end is the median of three.
        growth = statistics.median(sizes[-3:]) / statistics.median(sizes[:3])
        result.target(f"the {side}'s memory, last runs against first", growth, "at most", 1.1)
    return result


def gpu(options):
    import torch

    if not torch.cuda.is_available() and not options.quick:
        raise Skipped("there is no CUDA device")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU, only to try the code"
    result = Result(f"Training on `large`, on {name}", ["loader", "best setting", "step ms", "device idle, %"])
    with Child("contenders.training:Network", device=device) as network:
        width, alone = network.call("calibrate", step_seconds=_DEVICE_STEP_SECONDS)
    result.rows.append(["none: one batch, already on the device", f"width {width}", number(1000 * alone), ""])
    entrants = [
        replace(BATCHWIRE, target="training:Remote", arguments={"device": device, "width": width}),
        replace(DATALOADER, target="training:Local", arguments={"device": device, "width": width}),
    ]
    with Race(result, "large", entrants, options) as race:
        race.tune(2 * options.seconds)
        race.run(2 * options.seconds)
    for lane in race.lanes.values():
        step = spread([1000 / rate for rate in lane.values()])
        result.rows.append([lane.label, describe(lane.setting), step, spread(lane.values("idle_share"), 100)])
    if device == "cuda":
        result.target("steps a second, against DataLoader", ratio(race.median("batchwire"), race.median("dataloader")))
        result.target("steps a second, against no loader", ratio(race.median("batchwire"), 1 / alone), form="{:.0%}")
    return result
