"""Previews: samples and batches as JSON, for people."""
