"""Faults across real processes, whole and by halves. `make chaos` runs them."""
