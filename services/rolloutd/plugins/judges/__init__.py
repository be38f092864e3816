"""The judges. `registry` builds the one that a config names."""
