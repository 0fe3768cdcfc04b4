"""Arguments and results nested in tuples, lists and dicts."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any


def map_leaves(function: Callable[[Any, str], Any], tree: Any, path: str = "") -> Any:
    """The same nest with `function(leaf, path)` in place of each leaf, visited in order."""
    if isinstance(tree, dict):
        items = {key: map_leaves(function, item, f"{path}[{key!r}]") for key, item in tree.items()}
        return items if type(tree) is dict else _refilled(tree, items)
    if isinstance(tree, tuple | list):
        mapped = [map_leaves(function, item, f"{path}[{k}]") for k, item in enumerate(tree)]
        return tree._make(mapped) if hasattr(tree, "_make") else type(tree)(mapped)
    return function(tree, path)


def _refilled(original: Any, items: dict[Any, Any]) -> Any:
    try:
        result = copy.copy(original)
        for key, item in items.items():  # `update` has other meanings, as in a Counter
            result[key] = item
    except (TypeError, RuntimeError):  # it is immutable
        return type(original)(items)
    if getattr(original, "__dict__", None) is original:  # its items are its attributes
        result.__dict__ = result
    return result


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda leaf, _: found.append(leaf), tree)
    return found


def outline(tree: Any) -> list[tuple[str, int]]:
    """Which object lies at each path. It tells whether a nest has changed."""
    found: list[tuple[str, int]] = []
    map_leaves(lambda leaf, path: found.append((path, id(leaf))), tree)
    return found


@dataclass(frozen=True)
class Structure:
    """A nest without its leaves."""

    skeleton: Any

    @classmethod
    def of(cls, tree: Any) -> "Structure":
        return cls(map_leaves(lambda leaf, _: None, tree))

    def rebuilder(self) -> Callable[[list[Any]], Any]:
        """The quickest function that puts new leaves in."""
        skeleton = self.skeleton
        if skeleton is None:
            return itemgetter(0)
        is_flat = type(skeleton) in (tuple, list) and all(item is None for item in skeleton)
        return type(skeleton) if is_flat else self._rebuild

    def _rebuild(self, new: list[Any]) -> Any:
        remaining = iter(new)
        return map_leaves(lambda leaf, _: next(remaining), self.skeleton)
