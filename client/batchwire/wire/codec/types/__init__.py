"""The types that keep their class on the way, for a client that asks for "types". `registry` lists them."""
