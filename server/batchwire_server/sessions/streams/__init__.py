"""The serving of streamed datasets, whose steps are known only as they are made."""
