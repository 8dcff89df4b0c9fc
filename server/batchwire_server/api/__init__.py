"""The HTTP face of the server. It moves bytes, and never runs user code or looks inside a batch."""
