"""What the top of a file shows of its columns, from which `roles` completes the options."""
