"""Pipelines that are made from others: `mix` and `packed`. It runs in workers."""
