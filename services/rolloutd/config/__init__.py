"""The config file. Both services read all of it, so its models live here and not in either."""

from rolloutd.config.loading import load_config
from rolloutd.config.run import Config

__all__ = ["Config", "load_config"]
