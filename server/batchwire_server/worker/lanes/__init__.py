"""The lanes of iterable datasets: the passes themselves, and their trial at start-up."""
