"""The inference service: generates and judges the groups that the buffer leases to it.

A group's way through this package: `link` receives it, a `job` runs the agent for each rollout,
`generation` gets tokens from a `worker`, `rolloutd.plugins` judge and filter, and `link` reports.
"""
