"""Python sources: a `DataLoader`, `Pipeline` or dataset in the user's own code, or a function that builds one."""
