"""The options of a Python source."""

from batchwire_server.sources.options import PackOptions


class PythonOptions(PackOptions):
    """The options that change a pipeline which user code has built."""
