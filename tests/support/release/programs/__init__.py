"""Functions for an `Interpreter` to call. Each returns plain data, which compares exactly across versions."""
