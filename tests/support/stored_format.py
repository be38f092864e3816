"""The number of the format that today's code stores."""

from rolloutd.buffer.state.records import FORMAT_VERSION

CURRENT_FORMAT = FORMAT_VERSION
