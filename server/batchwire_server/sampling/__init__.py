"""Sampling: from settings to an order, its batches, and each rank's share. Pure arithmetic, for any process."""
