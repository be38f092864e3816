"""Agents decide what happens between a prompt and a finished rollout.

`registry` loads one, and `session` runs it. The others are the built-in agents.
"""
