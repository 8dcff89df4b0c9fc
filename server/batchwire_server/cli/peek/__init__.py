"""The `peek` command: its options, its requests, and what it prints."""
