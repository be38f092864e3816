"""Agents decide what happens between a prompt and a finished rollout.

`registry` loads a task's agent. `multi_turn`, `tool` and `program` are the built-in ones.

A `session` runs the agent for one rollout, and is the context that it gets. The session hands
`generate` and `reply` to `own_turns`, `call` to `calls`, and `endpoint` to `outlet`.
"""
