"""Child processes that never outlive their parent."""

from rolloutd.processes.child import Child

__all__ = ["Child"]
