"""Whatever is exported must keep working in every later release, so adding a name is a decision."""

import ast
import subprocess
import sys

import batchwire
import batchwire_server
from tests.support import ROOT

SERVER_ONLY = {
    *["batchwire_server", "fastapi", "starlette", "uvicorn", "uvloop", "httptools", "pydantic", "typer", "pyarrow"],
    *["tokenizers", "PIL", "prometheus_client", "cloudpickle", "ray"],
}
# Used where the trainer has them, and never required. TRL comes with datasets.
FRAMEWORKS = {"transformers", "accelerate", "lightning", "datasets"}


def test_the_clients_exports():
    errors = ["Auth", "Batchwire", "Data", "Limit", "NotFound", "Protocol", "Settings", "State", "Unavailable"]
    assert set(batchwire.__all__) == {"RemoteLoader", "offload", "register", *[f"{name}Error" for name in errors]}
    assert all(issubclass(getattr(batchwire, f"{name}Error"), batchwire.BatchwireError) for name in errors)
    assert not hasattr(batchwire, "Loader")


def test_registering_a_class_and_offloading_a_function_import_no_torch():
    calls = "batchwire.register(type('A', (), {})); batchwire.offload(dir)()"
    program = f"import sys, batchwire; {calls}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"


def test_the_exports_for_hugging_face():
    """Read from the source, since importing transformers takes seconds. The Trainer's tests import it."""
    module = ast.parse((ROOT / "client/batchwire/huggingface.py").read_text())
    assert [ast.literal_eval(node.value) for node in module.body if isinstance(node, ast.Assign)] == [["RemoteTrainer"]]


def test_the_servers_exports():
    names = {"PadCollate", "Pipeline", "SimpleDataset", "mix", "packed", "pad_collate", "serve_locally", "shards"}
    assert set(batchwire_server.__all__) == names
    assert all(getattr(batchwire_server, name).__doc__ for name in names)
    assert not hasattr(batchwire_server, "Loader")


def test_no_module_of_the_client_names_a_dependency_of_the_server():
    named = set()
    for path in (ROOT / "client").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]
                named.update(module.partition(".")[0] for module in modules)
    assert named - sys.stdlib_module_names - FRAMEWORKS == {"batchwire", "httpx", "msgpack", "numpy", "torch"}


def test_making_a_loader_imports_neither_the_server_nor_a_framework():
    program = """
import sys
import httpx, msgpack, numpy, torch
before = set(sys.modules)
from batchwire import RemoteLoader
RemoteLoader("http://127.0.0.1:1", "train")
print(*set(sys.modules) - before)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    imported = done.stdout.split()
    assert "batchwire.wire.codec.decode" in imported
    assert not {name.partition(".")[0] for name in imported} & (SERVER_ONLY | FRAMEWORKS)
