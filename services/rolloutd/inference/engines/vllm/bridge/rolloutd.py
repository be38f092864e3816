"""On a server's PYTHONPATH, this stands for rolloutd's package, without its imports.

So the server finds `extension` and `guard`, though its environment may have neither rolloutd nor
gRPC.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[4])]
