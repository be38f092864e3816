"""The process that writes the history and exports, so that no token passes through the leader."""
