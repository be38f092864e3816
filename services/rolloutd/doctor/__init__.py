"""`rolloutd doctor`: tries a config's Redis, ports and engines, before a run depends on them."""
