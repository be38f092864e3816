"""Kills, freezes and dropped connections across real processes. `make chaos` runs them."""
