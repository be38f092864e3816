"""Engines: the kinds of model server, behind the one interface in `base`."""
