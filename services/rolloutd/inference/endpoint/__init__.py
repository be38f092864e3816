"""An OpenAI- and Anthropic-compatible endpoint, through which any agent takes a rollout's turns.

`server` finds the rollout that a key opens. One of the `apis` reads the body as a `ChatRequest`.
The `responder` finds its place in the rollout's `tree` of turns, has the rollout's recorder sample
from the stored ids, and gives a `Reply`, which the same API writes out.
"""
