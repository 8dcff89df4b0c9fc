"""The batch codec: tensors and containers to frames, and back."""
