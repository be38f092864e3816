"""Sandboxes from Harbor's library: Docker, Kubernetes, Modal, Daytona, E2B and the rest.

Harbor needs Python 3.12, cannot be installed beside a server, and blocks its event loop. So it runs
in a process of its own, `worker.py`, and no other file imports it.
"""

from rolloutd.sandbox.harbor_provider.provider import Harbor

__all__ = ["Harbor"]
