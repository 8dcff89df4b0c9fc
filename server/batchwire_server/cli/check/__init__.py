"""The `check` command, which tries a target without serving it."""
