"""The Hugging Face `Trainer` for remote loaders. Needs transformers."""

from batchwire.integrations.trainer import RemoteTrainer

__all__ = ["RemoteTrainer"]
