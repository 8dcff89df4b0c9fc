"""The `demo` command, which trains a small model through a server."""
