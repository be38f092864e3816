"""`rolloutd plan`: the buffer's own rules, with engines on paper and a simulated clock."""
