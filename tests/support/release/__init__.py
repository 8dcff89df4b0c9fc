"""Support for `tests/compatibility`: earlier releases, and programs that run under them and under today's code.

`programs/` and `served/` run under every release, so they may use only the first one's public names.
"""
