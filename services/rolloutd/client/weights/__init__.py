"""Brings the trainer's weights to the workers. Only `updates` can be imported without torch."""
