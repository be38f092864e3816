"""The processes that write the history and exports, so that no token passes through the leader."""
