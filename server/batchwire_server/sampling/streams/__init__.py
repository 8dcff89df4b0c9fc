"""The orders of streamed datasets, which have no index and no known length."""
