"""Configuration: each setting defined once for flags, variables and TOML. Every process may import it."""
