"""Looks at processes, each of which may end at any moment."""

import contextlib

import psutil


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def are_gone(processes):
    return not any(map(is_alive, processes))


def descendants(condition, process=None):
    """The processes below this one, or below `process`, that meet the condition."""
    found = []
    for one in (process or psutil.Process()).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if condition(one):
                found.append(one)
    return found
