"""Batches per second and CPU per batch on each workload, beside every peer."""

import os
from dataclasses import replace

from tests.benchmarks.processes import ROOT, scratch
from tests.benchmarks.race import BATCHWIRE, DATALOADER, NO_WORKERS, PEERS, RELEASE, Lane, Race, describe
from tests.benchmarks.results import Result, Skipped, number, ratio, spread
from tests.benchmarks.workloads import pad_file, workload

_COLUMNS = ["loader", "best setting", "batches/s", "trainer's process, CPU µs/batch", "all processes, CPU µs/batch"]


def _uses_workers(setting):
    return bool(setting.get("workers") or setting.get("threads"))


def _add_lane(race, key, suffix, remark, wanted):
    """The key of a lane with the entrant's best setting among those `wanted`. Adds the lane if there is none."""
    if (best := race.lanes.get(key)) is None or wanted(best.setting):
        return key
    for _, setting in race.sweeps.get(key, []):
        if wanted(setting):
            race.add(Lane(key + suffix, f"{best.label}, {remark}", best.child, setting))
            break
    return key + suffix


def _race(title, name, entrants, options, length=1.0, equal_workers=False):
    """The result, the race, and the key of the DataLoader lane that has as many workers as batchwire."""
    workload(name)  # Missing data skips the whole benchmark, and a tokenizer is fetched only once.
    result, equal = Result(title, _COLUMNS), None
    with Race(result, name, entrants, options) as race:
        race.tune(length * options.seconds)
        if name == "pad":
            _add_lane(race, "grain", "-workers", "with workers", _uses_workers)
        if (grain := race.lanes.get("grain")) and not _uses_workers(grain.setting):
            grain.label += ", no workers"
        if equal_workers and (own := race.lanes.get("batchwire")):
            count = own.setting["workers"]
            equal = _add_lane(race, "dataloader", "-equal", "as many workers", lambda one: one["workers"] == count)
        race.run(length * options.seconds)
    for lane in sorted(race.lanes.values(), key=lambda lane: -lane.median()):
        cpu = [number(1e6 * lane.median(figure)) for figure in ("trainer_cpu", "total_cpu")]
        result.rows.append([lane.label, describe(lane.setting), spread(lane.values()), *cpu])
    return result, race, equal


def _against(race, key):
    return ratio(race.median("batchwire"), race.median(key))


def _against_fastest(result, race, what, wanted=lambda setting: True, bound=None):
    peers = [lane for key, lane in race.lanes.items() if not key.startswith("batchwire") and wanted(lane.setting)]
    if peers:
        best = max(peers, key=Lane.median)
        result.target(f"against the fastest {what}", _against(race, best.key), "at least", bound, peer=best.label)


def _cpu_target(result, race):
    share = ratio(race.median("batchwire", "trainer_cpu"), race.median("dataloader", "total_cpu"))
    result.target("trainer CPU per batch, against all of DataLoader's processes", share, "at most", 0.1, "{:.1%}")


def _release():
    """Its entrant, with the tree taken from git."""
    import pytest

    from tests.support.release.versions import RELEASES, export

    try:
        code = export(list(RELEASES)[-1], scratch() / "release")
    except pytest.skip.Exception as error:
        raise Skipped(error.msg) from None
    env = {**os.environ, **code.env, "PYTHONPATH": os.pathsep.join([code.env["PYTHONPATH"], str(ROOT)])}
    env["BATCHWIRE_CACHE_DIR"] = str(scratch() / "release-cache")
    return replace(RELEASE, arguments={"source": "pad_file", "root": str(code.root)}, env=env)


def pad(options):
    pad_file()
    entrants = [
        replace(BATCHWIRE, arguments={"source": "pad_file"}),
        replace(
            BATCHWIRE, key="batchwire-simple", label="batchwire, SimpleDataset", arguments={"source": "pad_simple"}
        ),
        *(DATALOADER, NO_WORKERS, *PEERS),
    ]
    skipped = {}
    try:
        entrants.insert(1, _release())
    except Skipped as error:
        skipped[RELEASE.label] = str(error)
    result, race, _ = _race("Token lists, padded in batches of 32", "pad", entrants, options)
    result.skipped |= skipped
    _against_fastest(result, race, "peer that uses workers", _uses_workers, 6)
    result.target("against DataLoader with workers", _against(race, "dataloader"), "at least", 8)
    result.target("against DataLoader with no workers", _against(race, "dataloader-0"), "at least", 1.5)
    share = ratio(*(race.median(one.key, "total_cpu") for one in (BATCHWIRE, RELEASE)))
    result.target("CPU per batch over all processes, against the last release's", share, "at most", 0.5, "{:.0%}")
    _cpu_target(result, race)
    return result


def pad_user(options):
    title = "The same, through a user's Dataset and NumPy collate"
    result, race, _ = _race(title, "pad", [BATCHWIRE, DATALOADER], options)
    result.target("against DataLoader with workers", _against(race, "dataloader"), "at least", 3.5)
    return result


def large(options):
    title = "Batches of 64 x 3 x 224 x 224 bytes, stacked from memory"
    result, race, _ = _race(title, "large", [BATCHWIRE, DATALOADER, NO_WORKERS, *PEERS], options)
    result.target("against DataLoader with workers", _against(race, "dataloader"), "at least", 1.7)
    result.target("against tf.data service", _against(race, "tf-data"), "at least", 1.8)
    _against_fastest(result, race, "peer")
    return result


def tokenize(options):
    title = "banking77, tokenized in the collate, in batches of 64"
    entrants = [BATCHWIRE, DATALOADER, NO_WORKERS, *PEERS]
    result, race, equal = _race(title, "tokenize", entrants, options, equal_workers=True)
    result.target("against DataLoader with as many workers", _against(race, equal), "at least", 1)
    _against_fastest(result, race, "peer")
    return result


def jpeg(options):
    title = "Photos decoded and cropped to 224 x 224, in batches of 64"
    entrants = [BATCHWIRE, DATALOADER, NO_WORKERS, *PEERS]
    result, race, equal = _race(title, "jpeg", entrants, options, length=1.5, equal_workers=True)
    result.target("against DataLoader with as many workers", _against(race, equal), "at least", 0.95)
    _against_fastest(result, race, "peer")
    _cpu_target(result, race)
    return result
