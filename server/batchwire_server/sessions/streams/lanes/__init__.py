"""The serving of iterable datasets, whose batches come from lanes in turn."""
