"""docs/protocol.md keeps up with the code."""

import io
import json
import re

import msgpack
import torch

from batchwire import BatchwireError
from batchwire.wire.codec.containers import BY_TAG
from batchwire.wire.codec.encode import encode_batch
from batchwire.wire.codec.types.registry import KINDS
from batchwire.wire.frames import ENCODINGS
from batchwire.wire.messages import End, EpochLayout, Notice, Places
from batchwire_server.api.models import SessionRequest
from tests.support import ROOT

PAGE = (ROOT / "docs/protocol.md").read_text()


def test_it_names_every_request_key_node_encoding_and_error_code():
    nodes = ["array", "scalar", "int", "host", "warned", *BY_TAG, *KINDS]
    codes = [kind.code for kind in BatchwireError.__subclasses__() if kind.code != "protocol"]
    assert len(nodes) > 10
    assert [
        name for name in [*SessionRequest.model_fields, *nodes, *ENCODINGS, *codes] if f"`{name}`" not in PAGE
    ] == []


def test_it_names_every_key_of_the_frames():
    keys = {key for message in (EpochLayout, Places, Notice, End) for key in message._fields} - {"url"}
    assert [key for key in [*keys, "notice", "place", "roster"] if f"`{key}`" not in PAGE] == []


def test_its_example_is_what_the_encoder_writes():
    pieces = encode_batch({"x": torch.tensor([[1, 2]]), "name": ["a"]}, {"step": 0, "consumed": 1, "indices": [0]})
    assert json.loads(re.search(r"```json\n(.*?)```", PAGE, re.S)[1]) == next(
        msgpack.Unpacker(io.BytesIO(b"".join(pieces)))
    )
