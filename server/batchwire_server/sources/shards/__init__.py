"""Sharded sources: files that are read as they are served, with no conversion first."""
