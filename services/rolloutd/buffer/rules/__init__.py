"""Scheduling, staleness and statistics as plain functions over a `Ledger`, with no I/O."""
