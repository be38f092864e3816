"""The one loop that changes a run, and what it knows of the inference services."""
