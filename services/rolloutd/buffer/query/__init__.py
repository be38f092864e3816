"""Queries over groups. `syntax` parses JSON into a tree, and each backend has a visitor for it."""
