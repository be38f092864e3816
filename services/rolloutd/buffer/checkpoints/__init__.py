"""Checkpoints: `manifest` and `tables` are the format, `folder` is the disk, `keeper` the calls."""
