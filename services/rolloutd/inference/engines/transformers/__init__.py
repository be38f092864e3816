"""A model that runs inside the inference service. Its modules need torch."""
