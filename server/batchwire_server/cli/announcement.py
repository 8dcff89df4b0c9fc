"""What `serve` prints once it is ready: the datasets, the functions' arguments, and a trainer's lines."""

import keyword
import logging
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from batchwire_server.cli.parameters import signature
from batchwire_server.cli.terminal import counted
from batchwire_server.config.logs import escape_controls
from batchwire_server.config.server import ServerSettings
from batchwire_server.config.targets import Target, python_options
from batchwire_server.sampling.streams.facts import LaneFacts
from batchwire_server.sources.options import split_python_target
from batchwire_server.sources.python.offer import Offer

if TYPE_CHECKING:
    from batchwire_server.api.server import Ready
    from batchwire_server.sampling.resolve import Defaults

_MOST_FIELDS = 6


def has_no_batching(served: "Defaults") -> bool:
    """Whether the defaults are those of a bare dataset, which no one would train with."""
    return served.batch_size == 1 and served.sampler is None and not served.shuffle


def announce(targets: Mapping[str, Target], settings: ServerSettings, ready: "Ready") -> None:
    token = None if ready.generated_token is None else ready.generated_token.get_secret_value()
    names = [name for target, offer in ready.offers.items() for name in offer.datasets or [target]]
    if settings.log_format == "json":
        logging.getLogger("batchwire").info("Serving %s at %s", ", ".join(names), ready.url)
        if token is not None:
            print(f"export BATCHWIRE_TOKEN={token}", flush=True)
        return
    width = max(map(len, names))
    shell = [f"export BATCHWIRE_TOKEN={token or '...  # the same as here'}"] * ready.has_token
    shell += dict.fromkeys(
        f"BATCHWIRE_URL={shlex.quote(ready.url)} python {_script(targets[name])}"
        for name, offer in ready.offers.items()
        if offer.opens_all
    )
    parts = {
        f"batchwire is serving at {ready.url} with {counted(ready.workers, 'worker')}": [
            f"  {name:<{width}}  {_contents(ready, name)}" for name in names
        ],
        "Trainers can set:": [
            f"  {name:<{width}}  {signature(offer.open, offer.missing(()), offer.defaults)}"
            for name, offer in ready.offers.items()
            if offer.open
        ],
        # These two are not indented, since Python would refuse that when pasted.
        "In the trainer's shell:": shell,
        "In the training script:": _python(ready),
    }
    lines = [line for heading, part in parts.items() if part for line in (heading, "", *part, "")]
    lines += ["An edit to the code is served from each trainer's next loop."] * settings.reload
    print("\n".join(map(escape_controls, [*lines, f"Inspect it at {ready.url}/"])), flush=True)


def _contents(ready: "Ready", name: str) -> str:
    if (dataset := ready.datasets.get(name)) is None:
        return "built when a trainer asks"
    fields = [
        field["dtype"] if path.isdigit() else f"{path} {field['dtype']}" for path, field in dataset.fields.items()
    ]
    size = "streamed" if dataset.stream else f"{dataset.defaults.size:,} samples"
    return f"{size:>19}   {', '.join(fields[:_MOST_FIELDS])}" + ", ..." * (len(fields) > _MOST_FIELDS)


def _script(target: Target) -> str:
    options = python_options(target)
    where, _ = (options and split_python_target(options.source)) or ("train.py", "")
    return shlex.quote(Path(where).name) if where.endswith(".py") else f"-m {where}"


def _python(ready: "Ready") -> list[str]:
    """A loader of the first target, and one of each function that takes parameters. Offloaded ones need none."""
    offers = [(name, offer) for name, offer in ready.offers.items() if not offer.opens_all]
    calls = [
        f"{_variable(name) if place else 'loader'} = {_loader(ready, name, offer)}"
        for place, (name, offer) in enumerate(offers)
        if not place or offer.open
    ]
    return ["from batchwire import RemoteLoader", *calls] if calls else []


def _variable(name: str) -> str:
    word = re.sub(r"\W", "_", name)
    return word if word.isidentifier() and not keyword.iskeyword(word) and word != "loader" else f"loader_{word}"


def _loader(ready: "Ready", target: str, offer: Offer) -> str:
    name = offer.datasets[0] if offer.datasets else target
    arguments = [f'"{ready.url}"', f'"{name}"']
    if (dataset := ready.datasets.get(name)) is not None and has_no_batching(dataset.defaults):
        arguments += ["batch_size=32", *["shuffle=True"] * (not isinstance(dataset.stream, LaneFacts))]
    if entries := _example(offer):
        arguments.append(f"params={{{', '.join(entries)}}}")
    return f"RemoteLoader({', '.join(arguments)})"


def _example(offer: Offer) -> list[str]:
    """What must be given, or else one default, so that the line runs as it is wherever it can."""
    if required := [name for name in offer.open if name.partition(".")[0] in offer.missing(())]:
        return [f'"{name}": ...' for name in required]
    plain = {name: one for name, one in offer.defaults.items() if not isinstance(one, dict | list)}
    return [f'"{name}": {plain[name]!r}' for name in offer.open if name in plain][:1]
