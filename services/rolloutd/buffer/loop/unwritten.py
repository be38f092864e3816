"""The keys whose pieces the history has yet to read, by its backlog as committed."""

from collections import Counter
from collections.abc import Mapping

from rolloutd.buffer.state.backlog import Entry


class Unwritten:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._keys: dict[str, str] = {}  # By entry.
        self._entries_of: Counter[str] = Counter()  # By key.
        self.follow(entries)

    def __contains__(self, key: str) -> bool:
        return key in self._entries_of

    def follow(self, changes: Mapping[str, Entry | None]) -> list[str]:
        """Takes a commit's changes, and gives the keys whose last entry has gone."""
        freed = []
        for name, entry in changes.items():
            if entry and entry.ended and name not in self._keys:
                self._keys[name] = entry.ended.group.key
                self._entries_of[entry.ended.group.key] += 1
            elif entry is None and (key := self._keys.pop(name, None)) is not None:
                self._entries_of[key] -= 1
                if not self._entries_of[key]:
                    del self._entries_of[key]
                    freed.append(key)
        return freed
