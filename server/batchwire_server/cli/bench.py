"""The `bench` command, which measures a live server."""

import dataclasses
import json
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from batchwire.errors import NotFoundError, SettingsError
from batchwire_server.cli.flags import AsJson, Authority, Dataset, SamplingFlags, Token, flags_from, given
from batchwire_server.cli.parameters import Param, read_params
from batchwire_server.cli.terminal import byte_size, counted, duration, say, text

if TYPE_CHECKING:
    from batchwire import RemoteLoader

_RETRY_SECONDS = 10  # Someone is watching, and a measurement across a long outage means nothing.
_RATES = ("batches_per_second", "samples_per_second", "bytes_per_second", "wait_share", "advice")


@flags_from(SamplingFlags, "Sampling (default: as served)")
def bench(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, or its replicas with commas between.")],
    dataset: Dataset,
    param: Param = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to read, over as many epochs as that takes.")] = 10,
    step_ms: Annotated[float, typer.Option(min=0, help="Sleep this long after each batch, as a training step.")] = 0,
    device: Annotated[str | None, typer.Option(help="Where tensors are delivered. Default: the CPU.")] = None,
    as_json: AsJson = False,
    token: Token = None,
    ca: Authority = None,
    **options: Any,
) -> None:
    """Measure a live server from this machine, and name the bottleneck."""
    from batchwire import RemoteLoader

    urls = [one.strip() for one in url.split(",")]
    settings = {"params": read_params(param), "rank": 0, "world_size": 1, **given(SamplingFlags, options)}
    with RemoteLoader(
        urls, dataset, name="batchwire bench", device=device, token=token, ca=ca, retry_for=_RETRY_SECONDS, **settings
    ) as loader:
        started = time.perf_counter()
        try:
            loader.peek()  # What is done only once, such as building a variant, stays out of the rates.
        except NotFoundError as error:
            if "no step" not in str(error):
                raise
            raise SettingsError(f"With these settings an epoch of {dataset!r} has no batch to measure.") from None
        first = time.perf_counter() - started
        if not as_json:
            say(f"Reading {dataset} from {', '.join(urls)} for {seconds:g} s")
        cpu = time.process_time()
        _read(loader, seconds, step_ms / 1e3)
        cpu = time.process_time() - cpu
        stats = loader.stats()
    if as_json:
        rates = {name: getattr(stats, name) for name in _RATES}
        print(json.dumps({**dataclasses.asdict(stats), **rates, "first_batch_seconds": first, "cpu_seconds": cpu}))
        return
    rows = {
        "read": f"{counted(stats.batches, 'batch')} in {duration(stats.seconds)}",
        "throughput": f"{stats.batches_per_second:,.1f} batches/s, {stats.samples_per_second:,.0f} samples/s, "
        f"{byte_size(stats.bytes_per_second)}/s on the wire",
        "first batch": duration(first),
        "waited": f"{duration(stats.waited_seconds)}, {stats.wait_share:.1%} of the time",
        "CPU here": f"{duration(cpu / stats.batches)} a batch",
        **({"reconnects": f"{stats.reconnects:,}"} if stats.reconnects else {}),
        "bottleneck": text(stats.bottleneck, "bold"),
    }
    say()
    for name, value in rows.items():
        say(text(f"  {name:<13}", "dim"), value)
    say()
    say(stats.advice)
    if not step_ms:
        say(text("This is the most that one trainer can draw. --step-ms tells whether yours would wait.", "dim"))


def _read(loader: "RemoteLoader", seconds: float, step_seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while True:
        for _ in loader:
            if step_seconds:
                time.sleep(step_seconds)
            if time.perf_counter() >= deadline:
                return
        if time.perf_counter() >= deadline:  # A sampler may leave later epochs empty.
            return
