"""Loops: what one `for` over a loader yields, and the states between its steps."""
