"""Everything that runs user code, and the pool through which the HTTP process asks for it."""
