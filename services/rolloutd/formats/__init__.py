"""Groups and rollouts as Arrow columns, and as the files that they are exported to."""
