"""Putting tracers in the place of held arrays while a function runs, and taking them back."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import is_
from typing import Any, Literal

import numpy as np

from refuse.errors import UnsupportedError, user_line
from refuse.frontends.numpy.frozen.reach import MISSING
from refuse.frontends.numpy.held.blame import Blame, tracers_in
from refuse.frontends.numpy.held.boxes import Box, boxes_of, changed
from refuse.frontends.numpy.held.places import Held, Places
from refuse.frontends.numpy.recording import active
from refuse.runtime import arrays
from refuse.runtime.arrays.base import on_host
from refuse.runtime.arrays.host import is_read_only

Role = Literal[
    "passed",  # to the kernels at each call, after the arguments
    "tied",  # it is one of the arguments too
    "idle",  # traced, but not known to be used for more than its shape and dtype
    "stored",  # traced, and then captured as a constant
    "pinned",  # not traced: it is a read-only mask, so the plan holds while it is the same object
]


class TraceAgainError(Exception):
    """The function has not failed, but what is `blamed` must be a constant, or had better be."""

    def __init__(self, blamed: set[Held], is_certain: bool) -> None:
        self.blamed, self.is_certain = blamed, is_certain


class LostWriteError(UnsupportedError):
    """The function changes a held array in a way that calls cannot repeat. No constant helps."""


@dataclass
class Loan:
    """How one trace treats each thing that is held. One with no role is frozen."""

    places: Places
    roles: dict[Held, Role]
    is_wary: bool = True  # whether a trace that succeeds may still blame something
    blame: Blame | None = field(default=None, init=False)  # once the function has started
    dropped: list[str] = field(default_factory=list, init=False)  # the attributes set to tracers

    def of(self, *roles: Role) -> list[Held]:
        return [held for role in roles for held, own in self.roles.items() if own == role]

    @property
    def lent(self) -> list[Held]:
        return self.of("passed", "tied", "idle", "stored")

    def recast(self, some: Collection[Held], role: Role | None) -> Loan:
        roles = {held: role if held in some else own for held, own in self.roles.items()}
        return replace(self, roles={held: own for held, own in roles.items() if own})

    @contextmanager
    def lending(self, tracers: dict[int, Any]) -> Iterator[None]:
        """`tracers` are by the id of what they stand for. A failure undoes all that was done."""
        stand_ins = {held: tracers[id(held.value)] for held in self.lent}
        blame, boxes = Blame(active(), stand_ins), boxes_of(self.places)
        self.blame = blame
        swaps = {id(held.value): x for held, x in stand_ins.items()}
        before = [box.read() for box in boxes]
        lent = [{key: _swapped(x, swaps) for key, x in each.items()} for each in before]
        memory = [_memory(x) for x in self.places.held if x not in self.roles]
        copies = [(x, x.copy()) for x in memory if x is not None]
        after = None
        try:
            for box, contents in zip(boxes, lent, strict=True):
                box.fill(contents)
            _keep_constant({held for held, x in stand_ins.items() if not self._lies_at(held, x)})
            yield
            known = {id(box.holder) for box in boxes}
            real = {id(x): held.value for held, x in stand_ins.items()}
            kept = zip(boxes, before, lent, strict=True)
            contents_after = [self._taken_back(*each, blame, real, known) for each in kept]
            if self.is_wary:
                _keep_constant(blame.of_success(), is_certain=False)
            after = contents_after
        finally:
            for box, contents in zip(boxes, after or before, strict=True):
                box.fill(contents)
            for array, copy in copies:
                if after is None and array.tobytes() != copy.tobytes():
                    array[...] = copy

    def _lies_at(self, held: Held, stand_in: Any) -> bool:
        """Whether the stand-in could be put in every place of what it stands for."""
        return all(self.places.read(number) is stand_in for number in held.parts)

    def _taken_back(
        self,
        box: Box,
        before: dict[Any, Any],
        lent: dict[Any, Any],
        blame: Blame,
        real: dict[int, Any],
        known: set[int],
    ) -> dict[Any, Any]:
        """What a box is to hold: the function's changes, but none that has a tracer in it."""
        now, after = box.read(), dict(before)
        for key in changed(lent, now):
            old, new = lent.get(key, MISSING), now.get(key, MISSING)
            tracers = tracers_in(new, known) if id(new) not in real else []
            was_lent = old is not before.get(key, MISSING)
            olds = blame.sources(tracers_in(old)) if tracers or was_lent else set()
            if olds & blame.sources(tracers):
                name = box.name_of(key)
                raise LostWriteError(
                    f"{name} is set to a new traced value, which would be lost",
                    hint="write into the array, with -= or [...] =, or return the new value",
                    where=user_line(),
                )
            if tracers:
                sources = blame.alone(tracers)
                if self.is_wary and not any(map(blame.is_written, sources)):
                    _keep_constant(sources, is_certain=False)  # it may be a cache, which they fill
                self.dropped.append(box.name_of(key))
                if isinstance(box.holder, list | deque):
                    return before
                continue
            _keep_constant(olds)  # it was replaced with a constant, which only a trace will do
            after[key] = real.get(id(new), new)
        return {key: x for key, x in after.items() if x is not MISSING}


def _keep_constant(blamed: set[Held], is_certain: bool = True) -> None:
    if blamed:
        raise TraceAgainError(blamed, is_certain)


def _swapped(value: Any, swaps: dict[int, Any]) -> Any:
    """A tuple cannot be changed, so it gets a stand-in too."""
    if id(value) not in swaps and issubclass(type(value), tuple):
        items = [_swapped(x, swaps) for x in tuple.__iter__(value)]
        if not all(map(is_, items, tuple.__iter__(value))):
            try:
                new = tuple.__new__(type(value), items)
            except TypeError:  # it is a native type
                return value
            getattr(new, "__dict__", {}).update(getattr(value, "__dict__", {}))
            swaps[id(value)] = new
    return swaps.get(id(value), value)


def _memory(held: Held) -> np.ndarray | None:
    """Of an array on the host that NumPy could write into."""
    array = held.value
    if held.device != "cpu" or is_read_only(array):
        return None
    library = arrays.library_of(array)
    if not library.is_writable(array):
        return None
    return on_host(library.info(array), library.key_and_address(array)[1])
