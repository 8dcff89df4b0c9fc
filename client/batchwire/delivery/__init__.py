"""Delivery: from received frames to tensors on the trainer's device."""
