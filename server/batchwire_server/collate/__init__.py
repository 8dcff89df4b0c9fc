"""Collation: padding, tokenizing and the conventions of fields. It runs in workers."""
