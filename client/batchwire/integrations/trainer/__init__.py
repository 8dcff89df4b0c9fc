"""The adapter for the Hugging Face `Trainer` and for TRL. Needs transformers."""

from batchwire.integrations.trainer.remote import RemoteTrainer
from batchwire.integrations.trainer.resuming import BatchwireState

__all__ = ["BatchwireState", "RemoteTrainer"]
