"""The HTTP API. It runs in the HTTP process, moves bytes, and never runs user code or looks inside a batch."""
