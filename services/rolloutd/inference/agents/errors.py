"""How an agent fails its rollout."""


class AgentError(Exception):
    """The agent broke a rule, or its program failed. The message is the rollout's whole error."""
