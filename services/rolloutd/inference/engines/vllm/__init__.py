"""vLLM servers, launched or attached. `engine` has the calls, and `wire` their bodies.

`extension` and `guard` run inside the server.
"""
