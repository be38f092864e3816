"""Judges and filters. Built in or the user's, they run in child processes that can be killed."""
