"""Judges, one to a file. `registry` builds the one that a config names."""
