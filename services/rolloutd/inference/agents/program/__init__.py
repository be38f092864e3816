"""The `program` agent. `agent` runs its command `in_sandbox`, or else `on_node`."""
