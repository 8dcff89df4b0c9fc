"""Sources of data, one folder a kind. The registry and the options are for any process; the rest runs in workers."""
