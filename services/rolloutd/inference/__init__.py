"""The inference service: it generates the groups that the buffer leases to it.

A group passes through these, each of which calls the next: `BufferStream` receives it, a `Job`
holds it, a `Session` runs the agent of each rollout, `Generation` samples a turn, a `Worker`
supervises a server, `InFlight` can abort its requests, and an `Engine` speaks its protocol.
"""
