"""Redis: the key schema, the atomic commit, the run's lease, and the embedded server."""
