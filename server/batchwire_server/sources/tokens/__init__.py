"""Token sources: flat files of token ids, mapped in place and served as consecutive rows."""
