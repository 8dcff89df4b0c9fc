"""Starting `batchwire serve` for a benchmark."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.benchmarks.workloads import pad_file
from tests.support import Server


def target(source):
    """The arguments that serve `source` under that name: "pad_file", or a name in served.py."""
    if source == "pad_file":
        return [f"{source}={pad_file()}", "--tokens", "tokens", "--label", "label"]
    return [f"tests.benchmarks.served:{source}"]


@contextmanager
def serving(*commands, env=None):
    """A server for each list of arguments, started side by side."""
    with ExitStack() as stack:
        with ThreadPoolExecutor(len(commands)) as pool:
            servers = list(pool.map(stack.enter_context, [Server(*command, env=env) for command in commands]))
        yield servers
