"""Starting `batchwire serve` for a benchmark."""

from tests.benchmarks.workloads import pad_file
from tests.support import Server, running


def target(source):
    """The arguments that serve `source` under that name: "pad_file", or a name in served.py."""
    if source == "pad_file":
        return [f"{source}={pad_file()}", "--tokens", "tokens", "--label", "label"]
    return [f"tests.benchmarks.served:{source}"]


def serving(*commands):
    """A context manager that gives a server for each list of arguments."""
    return running(*(Server(*command) for command in commands))
