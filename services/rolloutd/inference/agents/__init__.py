"""Agents decide what happens between a prompt and a finished rollout.

`registry` loads a task's agent. `multi_turn`, `tool`, `shell` and `program` are the built-in ones.

A `session` runs the agent for one rollout, and is the context that it gets. The session hands
`generate` and `reply` to `own_turns`, and `call` and each step in the sandbox to `calls`.
"""
