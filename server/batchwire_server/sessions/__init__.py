"""Sessions and their streams: plans, read-ahead, ordering and the memory budget. It runs in the HTTP process."""
