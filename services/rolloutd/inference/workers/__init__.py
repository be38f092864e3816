"""A worker is one engine under supervision: its weights, its requests and its health."""
