"""The files that rollouts are exported to."""
