"""Keeps a process from holding on to memory that it has freed."""

import ctypes
import platform

_M_ARENA_MAX = -8  # From glibc's malloc.h.


def share_heaps_between_threads() -> None:
    """By default glibc gives each thread a heap, which keeps the largest messages that it has held.

    Call this before the process starts its threads.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)
