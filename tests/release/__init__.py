"""What each release promised. A release's folder never changes once it is recorded.

These tests use rolloutd only as a user can, so that no change to its insides has to touch them.
"""

from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/proto"))
