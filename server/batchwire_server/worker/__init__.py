"""The worker program, which runs user code. The HTTP process never imports it."""
