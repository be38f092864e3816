"""What callers can do to a run. Each operation hands its changes to the loop's mailbox."""
