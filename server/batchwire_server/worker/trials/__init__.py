"""The trials of a pipeline at start-up, and what they yield: its description, fingerprint and cache."""
