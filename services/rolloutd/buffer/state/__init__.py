"""The run's records, their statuses and ages, and the ledger that holds them in memory."""
