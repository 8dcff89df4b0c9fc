"""The stream with no loading behind it, beside a bare socket: on loopback, over TLS, and over slower links."""

from dataclasses import replace

from tests.benchmarks.processes import scratch
from tests.benchmarks.race import BATCHWIRE, RAW, Race
from tests.benchmarks.relay import GIGABIT, LOOPBACK
from tests.benchmarks.results import Result, ratio, spread
from tests.benchmarks.workloads import workload

_IDLE, _STEPS, _SPIN = "idle", "10 ms of Python between batches", "main thread always in Python"
_LOADS = {_IDLE: {}, _STEPS: {"load": ["python", 0.01]}, _SPIN: {"load": ["spin"]}}
_LINKS = {
    "20 ms round trip": {"link": {"round_trip": 0.02}},
    "1 Gbit/s": {"link": {"bytes_per_second": GIGABIT}},
    "1 Gbit/s and 20 ms": {"link": {"round_trip": 0.02, "bytes_per_second": GIGABIT}},
}


def _compare(result, entrants, cases, options, rounds=None):
    """Returns the median bytes a second of batchwire and of the socket, for each case."""
    size = workload("ready").batch.nbytes
    with Race(result, "ready", entrants, options) as race:
        race.tune(options.seconds)
        tuned, race.lanes = race.lanes.values(), {}
        for name, case in cases.items():
            for lane in tuned:
                lane = replace(lane, key=f"{lane.key}, {name}", load=case.get("load"), turns=[])
                if "link" in case:
                    race.add(replace(lane, setting={**lane.setting, **case}))
                else:
                    race.lanes[lane.key] = lane
        race.run(options.seconds, rounds)
    rates = {}
    for name in cases:
        lanes = [race.lanes.get(f"{one.key}, {name}") for one in entrants]
        result.rows.append([name, *(spread(lane.values(), size / 1e6) if lane else "" for lane in lanes)])
        rates[name] = [lane and size * lane.median() for lane in lanes]
    return rates


def stream(options):
    result = Result("Ready-made 9.6 MB batches", ["trainer", "batchwire MB/s", "raw TCP MB/s"])
    for name, rates in _compare(result, [BATCHWIRE, RAW], _LOADS, options).items():
        result.target(f"{name}: share of raw TCP", ratio(*rates), "at least", 0.8 if name == _IDLE else 0.5, "{:.0%}")
    return result


def tls(options):
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(scratch() / "ca.pem")
    authority.issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(scratch() / "server.pem")
    entrants = [replace(one, arguments={"tls": str(scratch())}) for one in (BATCHWIRE, RAW)]
    result = Result("Ready-made 9.6 MB batches over TLS", ["trainer", "batchwire MB/s", "bare TLS socket MB/s"])
    # The bare socket starves, and then takes seconds over each batch.
    rates = _compare(result, entrants, _LOADS, replace(options, workers=[1]), min(options.rounds, 2))
    for name, pair in rates.items():
        result.target(f"{name}: share of a bare TLS socket", ratio(*pair), form="{:.0%}")
    result.target(
        f"{_SPIN}: share of the idle rate", ratio(rates[_SPIN][0], rates[_IDLE][0]), "at least", 0.25, "{:.0%}"
    )
    return result


def link(options):
    result = Result("Ready-made 9.6 MB batches through a relay", ["link", "batchwire MB/s", "raw TCP MB/s"])
    rates = _compare(result, [BATCHWIRE, RAW], _LINKS, replace(options, workers=[1]), min(options.rounds, 3))
    for name, (own, raw) in rates.items():
        if limit := _LINKS[name]["link"].get("bytes_per_second"):
            result.target(f"{name}: share of the link", ratio(own, limit), "at least", 0.9, "{:.0%}")
        else:
            result.target(f"{name}: share of raw TCP", ratio(own, raw), "at least", 0.9, "{:.0%}")
    return result
