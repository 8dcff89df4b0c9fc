"""Files wherever they are kept: on this machine, or behind any fsspec URL."""
