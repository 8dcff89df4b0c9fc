"""The options of a Python source."""

from batchwire_server.sources.options import PackOptions


class PythonOptions(PackOptions):
    """What can be changed from outside in a pipeline that user code has built."""
