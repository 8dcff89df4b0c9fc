"""Streams: reading an epoch from one server or several, ahead of the loop and through outages."""
