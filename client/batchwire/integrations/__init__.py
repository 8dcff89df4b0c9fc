"""Adapters for training frameworks, one module a library. All the client's use of their internals is here."""
