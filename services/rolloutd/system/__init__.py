"""Plumbing: asyncio, sockets, child processes, disks and process groups.

This file imports nothing, since the client uses some of these modules and must stay light.
"""
