"""Weights that travel as deltas: what the trainer writes, and the inference services read."""
