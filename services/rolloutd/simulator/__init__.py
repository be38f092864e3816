"""A stand-in for an SGLang server, for tests, benchmarks and capacity planning.

`model` says what it writes, `engine` how long that takes, and `server` speaks SGLang's HTTP API.
"""
