"""The user's own code, and its built-in counterparts.

Judges and filters run in child processes that can be killed. A call goes from the `pool` to each
judge's `caller`, which waits its turn in a `share` of the processes. `process` is the service's end
of one, `launcher` forks it, and `host` is what runs inside it.
"""
