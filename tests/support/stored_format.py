"""The number of the format that today's code stores."""

from rolloutd.buffer.checkpoints import manifest
from rolloutd.buffer.state import records

CURRENT_FORMAT = max(records.FORMAT_VERSION, manifest.FORMAT_VERSION)
