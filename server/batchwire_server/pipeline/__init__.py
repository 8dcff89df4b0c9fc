"""`Pipeline`, its defaults, and the fetching of its samples. It runs in workers."""
