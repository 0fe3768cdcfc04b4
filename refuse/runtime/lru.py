"""A table of bounded size, for plans and kernels."""

import itertools
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class LRUCache(Generic[T]):
    """A table that forgets its least recently used entries. Reading it takes no lock."""

    def __init__(self, limit: int) -> None:
        self.limit, self.clock = limit, itertools.count()
        self.entries: dict[Hashable, list[Any]] = {}  # the time of its last use, and a value

    def get(self, key: Hashable) -> T | None:
        entry = self.entries.get(key)
        if entry is None:
            return None
        entry[0] = next(self.clock)
        return entry[1]

    def put(self, key: Hashable, value: T) -> T:
        self.entries[key] = [next(self.clock), value]
        if len(self.entries) > self.limit:  # several go at once, as finding them takes a while
            by_age = sorted(self.entries.copy().items(), key=lambda item: item[1][0])
            for oldest, _ in by_age[: 1 + self.limit // 16]:
                self.entries.pop(oldest, None)
        return value
