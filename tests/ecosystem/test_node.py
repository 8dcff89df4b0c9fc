"""The Node reader, written to docs/protocol.md, gets the batches that the Python client gets."""

import hashlib
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from batchwire import RemoteLoader
from tests.support import ROOT, Server, tensor_bytes
from tests.support.apps.deployed import large, targets

FOLDER = ROOT / "docs/examples/node"
pytestmark = pytest.mark.skipif(
    not (shutil.which("node") and (FOLDER / "node_modules").is_dir()), reason=f"needs Node, and npm ci in {FOLDER}"
)
TOKEN = "for-node"
# Prints each batch as a line of JSON with its arrays hashed, and waits after the first until its input closes.
PRINTER = """
import { createHash } from "node:crypto";
import { text } from "node:stream/consumers";
import { epoch } from "./reader.js";
const hashed = (_, value) =>
  ArrayBuffer.isView(value) ? createHash("sha1").update(value).digest("hex")
  : typeof value === "bigint" ? `${value}` : value;
for await (const item of epoch(...JSON.parse(process.argv[1]))) {
  console.log(JSON.stringify(item, hashed));
  if (item.step === 0) await text(process.stdin);
}
"""


def _varied(indices):
    values = torch.tensor(indices)
    return {
        "floats": (values / 3, values.double()[:, None], values.bfloat16()),
        "numpy": {"flags": values.numpy() > 4, "empty": np.zeros((0, 3), np.int16), "scalar": np.float32(1.5)},
        "plain": [None, True, -7, 0.25, "naïve", -(2**70), {"t": "a key like the tag"}],
    }


def varied():
    return DataLoader(range(10), batch_size=4, collate_fn=_varied)


def seeded():
    """With a seed that no JavaScript number holds."""
    return DataLoader(large().dataset, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(2**63 + 1))


@pytest.fixture(scope="module")
def server():
    served = *targets("tokens"), f"{__name__}:varied", f"{__name__}:seeded"
    with Server(*served, "--workers", 1, "--token", TOKEN) as server:
        yield server


def node(server, dataset, settings, **options):
    arguments = json.dumps([server.url, dataset, settings, {"token": TOKEN, **options}])
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(["node", "--input-type=module", "-e", PRINTER, arguments], cwd=FOLDER, text=True, **pipes)


def as_printed(value):
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        data = tensor_bytes(value) if isinstance(value, torch.Tensor) else value.tobytes()
        dtype = str(value.dtype).removeprefix("torch.")
        return {"dtype": dtype, "shape": list(value.shape), "data": hashlib.sha1(data).hexdigest()}
    if isinstance(value, dict):
        return {key: as_printed(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_printed, value))
    return str(value) if isinstance(value, int) and abs(value) > 2**64 else value


def from_python(server, dataset, settings, number=0):
    with RemoteLoader(server.url, dataset, token=TOKEN, **settings) as loader:
        loader.set_epoch(number)
        return [{"step": loader.last.step, "indices": loader.last.indices, "batch": as_printed(one)} for one in loader]


@pytest.mark.parametrize(
    ("dataset", "settings"),
    [("varied", {}), ("tokens", {"shuffle": True, "seed": 7, "batch_size": 32, "rank": 1, "world_size": 3})],
)
def test_the_same_batches_as_python(server, dataset, settings):
    printed, errors = node(server, dataset, settings, number=2).communicate()
    assert list(map(json.loads, printed.splitlines())) == from_python(server, dataset, settings, 2), errors


def test_it_goes_on_after_the_server_restarts(server):
    with node(server, "seeded", {}) as process:
        lines = [process.stdout.readline()]
        server.kill()
        process.stdin.close()
        server.start()
        lines += process.stdout
        assert process.wait() == 0, process.stderr.read()
    assert list(map(json.loads, lines)) == from_python(server, "seeded", {})


@pytest.mark.parametrize(
    ("settings", "token", "said"),
    [({}, TOKEN, "step 24 ["), ({}, "", "The token is missing"), ({"max_tokens": 2}, TOKEN, "Raise max_tokens")],
)
def test_the_command_prints_batches_or_the_servers_error(server, settings, token, said):
    command = ["node", "reader.js", server.url, "tokens", json.dumps(settings)]
    env = {**os.environ, "BATCHWIRE_TOKEN": token}
    done = subprocess.run(command, cwd=FOLDER, env=env, capture_output=True, text=True)
    assert said in (done.stderr if done.returncode else done.stdout)
    assert bool(done.returncode) != said.startswith("step")
