"""Images whose labels or captions are in a table, which holds their file names or their bytes."""
