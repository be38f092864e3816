"""The user's own code, and its built-in counterparts.

Judges and filters run in child processes that can be killed: `pool` starts them, and `host` is one.
"""
