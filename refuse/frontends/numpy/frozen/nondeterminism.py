"""Noticing that a function draws random numbers or reads the clock."""

import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from refuse.frontends.numpy.frozen.reach import Reach, stored

_GENERATORS = {
    "numpy.random": ("Generator", "RandomState", "BitGenerator", "SeedSequence"),
    "random": ("Random",),
    "torch": ("Generator",),
}
_SOURCES = {"random", "secrets", "uuid", "urandom", "time", "datetime"}
_CLOCKS = {"datetime.now", "datetime.utcnow", "date.today"} | {
    name + unit
    for name in ("time", "perf_counter", "monotonic", "process_time")
    for unit in ("", "_ns")
}


class Nondeterminism:
    """It is made before the function runs."""

    def __init__(self, reach: Reach) -> None:
        self._reach, self._words = reach, _words(reach)
        self._reached, self._libraries = _states(reach), self._libraries_states()
        self._heard: set[str] = set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """The clock and the system's entropy have no state to compare, so we listen for calls.

        That takes the hook for profilers, and is too slow to do without a reason.
        """
        if sys.getprofile() is not None or not _SOURCES & self._words:
            yield
            return
        sys.setprofile(self._hear)
        try:
            yield
        finally:
            sys.setprofile(None)

    def drawn(self, now: Reach) -> list[str]:
        """The names of the sources that the function has used."""
        libraries = self._libraries_states()
        return [
            *(key[0] for key, state in _states(now).items() if state != self._reached.get(key)),
            *(name for name, state in self._libraries.items() if state != libraries[name]),
            *sorted(self._heard),
        ]

    def _hear(self, frame: FrameType, event: str, callee: Any) -> None:
        name = callee.__qualname__ if event == "c_call" else ""
        if name in _CLOCKS and self._reach.is_users(frame.f_globals.get("__name__")):
            self._heard.add("the clock")
        elif name == "urandom" or (name == "Random.seed" and frame.f_locals.get("a", 0) is None):
            files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
            if not any("importlib" in file for file in files):  # a module may seed itself
                self._heard.add("the system's entropy")

    def _libraries_states(self) -> dict[str, Any]:
        found: dict[str, Any] = {"random": random.getstate()}
        if "numpy.random" in sys.modules or "random" in self._words:  # NumPy imports it on demand
            found["np.random"] = _comparable(np.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            found["torch's generator"] = _state(torch.default_generator)
        return found


def is_generator(value: Any) -> bool:
    return issubclass(type(value), _generator_types())


def _generator_types() -> tuple[Any, ...]:
    modules = sys.modules
    return tuple(getattr(modules.get(x), name, ()) for x in _GENERATORS for name in _GENERATORS[x])


def _states(reach: Reach) -> dict[tuple[str, int], Any]:
    kinds = _generator_types()
    generators = [x for x in reach.parts if issubclass(type(x.value), kinds)]
    return {(x.name, id(x.value)): _state(x.value) for x in generators}


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if type(generator).__module__.startswith("torch"):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        return _comparable(generator.get_state(legacy=False))
    bits = getattr(generator, "bit_generator", generator)
    seeds = getattr(bits, "seed_seq", None)  # which counts its children
    return _comparable(bits.state), getattr(seeds, "n_children_spawned", 0)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [*map(_comparable, state.values())]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _words(reach: Reach) -> set[str]:
    """The names in the code, and those of the modules that what it reaches comes from."""
    names = [stored(key, part.value) for part in reach.parts for key in ("__module__", "__name__")]
    names += reach.mentions.imports
    words = {word for name in names if type(name) is str for word in name.split(".")}
    return words | reach.mentions.attributes
