"""Sessions and their streams: plans, read-ahead, ordering, flow control and the memory budget."""
