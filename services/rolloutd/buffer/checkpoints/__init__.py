"""`manifest` and `tables` are the format, `folder` is the disk, and `checkpointer` the calls."""
