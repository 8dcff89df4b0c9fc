"""Training jobs as their trainers see them: reports, states, errors and skips. No batch depends on any of it."""
