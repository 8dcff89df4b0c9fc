"""Datasets that have no index: shards, iterable datasets, and mixes of them."""
