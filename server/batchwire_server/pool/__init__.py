"""The pool, which starts workers and hands them jobs. It runs in the HTTP process."""
