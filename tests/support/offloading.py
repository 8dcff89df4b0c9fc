"""A bridge from the decorator to the server's build code, in this process: a real variant takes seconds to start."""

import os
from unittest import mock

import msgpack

from batchwire.errors import SettingsError
from batchwire.streams.session import Session
from batchwire.wire.messages import Built
from batchwire.wire.params import from_text, to_text
from batchwire_server.sources.python.calling import offer_of
from batchwire_server.sources.python.options import PythonOptions
from batchwire_server.sources.python.source import load


class Bridge:
    """Stands in for POST /v1/variants alone, and keeps what each request has built."""

    def __init__(self, monkeypatch):
        self.targets, self.offers, self.pipelines, self._patch = {}, [], [], monkeypatch
        monkeypatch.setenv("BATCHWIRE_URL", "http://127.0.0.1:1")
        monkeypatch.setattr(Session, "build", lambda session, variant, **_: self._build(session.dataset, variant))

    def serve(self, target):
        self.targets[target.__name__] = target
        return target

    def be_rank(self, rank, size):
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size}.items():
            self._patch.setenv(name, str(value))

    def _build(self, name, variant):
        target, options = self.targets[name], PythonOptions(source="script.py:target")
        params = offer_of(target, options).admit(name, from_text(variant.params))
        with mock.patch.dict(os.environ):
            for variable in ("BATCHWIRE_URL", "RANK", "LOCAL_RANK", "WORLD_SIZE"):
                os.environ.pop(variable, None)
            try:
                pipelines, offer = load(name, target, options, params)
            except SettingsError as error:
                raise SettingsError(f"Cannot serve {name!r}: {error}") from None
        self.offers.append(offer)
        self.pipelines.append(pipelines)
        return Built(to_text(offer.decisive(params)), "", msgpack.unpackb(msgpack.packb(offer.shape)))


def settings(loader):
    """What a loader adds to the served defaults."""
    return loader._sampling.batch_size, loader._rank, loader._world_size
