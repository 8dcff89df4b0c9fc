"""The kinds of store that files are kept in. Each makes single attempts, and says which failures may pass."""
