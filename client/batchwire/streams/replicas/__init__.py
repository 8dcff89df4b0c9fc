"""Replicas: one stream striped over several identical servers."""
