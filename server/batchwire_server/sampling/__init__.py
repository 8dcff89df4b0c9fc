"""Settings -> order -> batches -> ranks. Pure arithmetic: no torch, no I/O, no user code."""
