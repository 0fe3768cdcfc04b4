"""Telling the user when state that tracing froze does not stay still."""

import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from refuse.errors import UnsupportedError, warn
from refuse.frontends.numpy.frozen.nondeterminism import Nondeterminism
from refuse.frontends.numpy.frozen.reach import CONTAINERS, Reach
from refuse.frontends.numpy.frozen.snapshot import Snapshot
from refuse.runtime.arguments import FLOATS

__all__ = ["LENDING", "Snapshot", "Watch"]

T = TypeVar("T")

# Every call compares a state that costs little. Comparing a larger one may take one part in SHARE
# of the time that passes, and can save up for BURST, so only a busy loop has calls that skip it.
LITTLE, SHARE, BURST = 32_000, 32, 4_000_000_000  # nanoseconds, a ratio, and nanoseconds

_CHANGED = "{function} does not see that {names} changed after it was traced"

LENDING = threading.RLock()
"""Taken while tracers may lie in the user's objects, and by a thread that has met one there."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LENDING.acquire, after_in_parent=LENDING.release, after_in_child=LENDING.release
    )


class Watch:
    """Tells the user, once for each name, of state that one function's plans do not follow.

    The `roots` of that state are the function and those of its arguments that are objects.
    """

    def __init__(self, function: Any, name: str) -> None:
        self._name = name
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._told: set[tuple[str, str]] = set()
        self._due = -BURST

    def reach(self, names: Sequence[str], roots: Sequence[Any]) -> Reach:
        return Reach(names, roots, self._package, with_assigned=True)

    def trace(
        self, run: Callable[[], T], reach: Reach, followed: Collection[int], has_floats: bool
    ) -> tuple[T, Snapshot]:
        """Call `run`, and tell of what the function did that its plan will not do again.

        The objects with the ids `followed` are not frozen.
        """
        names, roots = reach.names, reach.roots
        before, draws = Snapshot(reach, followed), Nondeterminism(reach)
        with draws.listening():
            traced = run()
        changed = before.changes(roots)
        reach = Reach(names, roots, self._package, with_assigned=False)
        after = Snapshot(reach, followed)
        self._tell(
            draws.drawn(reach),
            "{function} draws from {names} only when it is traced, so later calls repeat the draw",
            "draw from a np.random.Generator that is an argument or an attribute",
        )
        self._tell(
            changed,
            "{function} changes {names} only when it is traced, and later calls will not",
            "return the new value, or write into an array that is an argument or an attribute",
        )
        self._tell(
            after.unwatched,
            "{function} reads {names} only when it is traced, and a change would go unnoticed",
            "pass it as an argument; a NumPy array can also be made read-only",
        )
        kinds = {type(part.value) for part in reach.parts if id(part.value) in followed}
        self._tell(
            _exact_types(reach, [np.ndarray, *kinds, *(FLOATS if has_floats else ())]),
            "{function} compares a type with {names}, which the tracer of an argument is not",
            "use isinstance",
        )
        return traced, after

    def tell_of_dropped(self, names: Sequence[str]) -> None:
        self._tell(
            names,
            "{function} changes {names} only when it is traced, and a traced value cannot be kept",
            "return the value, or write into an array that is already there",
        )

    def tell_of_copies(self, reach: Reach, copied: Collection[type]) -> None:
        """The function gets copies of dataclasses of these classes, and may meet the originals."""
        if reach.mentions.identity_checks:
            self._tell(
                [part.name for part in reach.parts if type(part.value) in copied],
                "{function} uses `is` or id(), and gets a copy of an argument that may be {names}",
                "declare that dataclass with eq=False, so that it is not copied",
            )

    def allow_sizes(self, reach: Reach) -> None:
        """Raise if the function could tell a size that varies from an int."""
        if lines := reach.mentions.type_checks:
            message = f"{self._name} uses type(), which does not give int for a size that varies"
            raise UnsupportedError(message, hint="use isinstance, or x.__class__", where=min(lines))

    def check(self, state: Snapshot, roots: Sequence[Any]) -> None:
        """Tell of what has changed since `state` was taken."""
        if (changed := self._changes(state, roots)) and self._untold(changed, _CHANGED):
            with LENDING:
                changed = state.changes(roots)
            self._tell(changed, _CHANGED, "pass what changes as an argument")

    def _changes(self, state: Snapshot, roots: Sequence[Any]) -> Sequence[str]:
        if state.cost <= LITTLE:
            return state.changes(roots)
        if time.monotonic_ns() < self._due:
            return ()
        changed = state.changes(roots)
        self._due = max(self._due, time.monotonic_ns() - BURST) + SHARE * state.cost
        return changed

    def _untold(self, names: Sequence[str], message: str) -> list[str]:
        return [name for name in dict.fromkeys(names) if (message, name) not in self._told]

    def _tell(self, names: Sequence[str], message: str, hint: str) -> None:
        if new := self._untold(names, message):
            listed = ", ".join(new[:4]) + (f" and {len(new) - 4:,} more" if len(new) > 4 else "")
            warn(message.format(function=self._name, names=listed), hint=hint)
            self._told.update((message, name) for name in new)


def _exact_types(reach: Reach, types: Sequence[type]) -> list[str]:
    """The types that the code tests for exactly, by name or through a table, and will not find."""
    kinds = {kind.__name__: kind for kind in types}
    found = kinds.keys() & reach.mentions.beside_type
    if reach.mentions.typed:
        held = [x.value for x in reach.parts if type(reach.parts[x.holder].value) in CONTAINERS]
        found |= {name for name, kind in kinds.items() if any(x is kind for x in held)}
    return sorted(found)
