"""The jobs of sharded datasets, and of mixes with a streamed part."""
