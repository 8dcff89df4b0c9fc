"""What a loader tells its servers of the training loop, for people to look at. No batch depends on it."""
