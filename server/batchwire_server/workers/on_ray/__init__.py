"""Workers as Ray actors. Only `--ray` imports this package, so nothing else needs Ray."""
