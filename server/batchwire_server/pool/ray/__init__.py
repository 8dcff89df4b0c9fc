"""The Ray backend. Only `--ray` imports this package, so nothing else needs Ray."""
