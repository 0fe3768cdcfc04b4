"""A function around an executable: how its floats become scalars, and its outputs results."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from refuse.runtime.arguments import Arguments
from refuse.runtime.arrays import NUMPY, OTHER
from refuse.runtime.call import Call
from refuse.runtime.trees import Structure


class HostStep(NamedTuple):
    """slots[result] = function(*(slots[k] for k in operands)), for an operator or a ufunc."""

    result: int
    function: Callable[..., Any]
    operands: tuple[int, ...]


class HostProgram(NamedTuple):
    """Arithmetic on a call's float arguments, which fill the first slots."""

    rest: tuple[Any, ...]
    steps: tuple[HostStep, ...]
    wanted: tuple[int, ...]
    unboxes: bool = False  # whether NumPy's scalars are to become Python's numbers

    def __call__(self, floats: Sequence[float]) -> list[Any]:
        slots = [*floats, *self.rest]
        for result, function, operands in self.steps:
            slots[result] = function(*[slots[k] for k in operands])
        values = [slots[k] for k in self.wanted]
        if self.unboxes:
            return [x.item() if isinstance(x, np.generic) else x for x in values]
        return values


class Result(NamedTuple):
    """An "output" or a mutated "argument" by number, a "host" program, or a "fixed" value."""

    source: Literal["output", "argument", "host", "fixed"]
    value: Any

    def find(self, outputs: Sequence[Any], arrays: Sequence[Any], floats: Sequence[float]) -> Any:
        if self.source == "host":
            return self.value(floats)[0]
        if self.source == "fixed":
            return self.value
        return (outputs if self.source == "output" else arrays)[self.value]


class Convention(NamedTuple):
    scalars: HostProgram
    results: tuple[Result, ...]
    structure: Structure  # of the results


class Function:
    """A call, and its convention."""

    def __init__(self, call: Call, convention: Convention) -> None:
        self.call, self.convention = call, convention
        self.scalars = convention.scalars if convention.scalars.wanted else None
        self.rebuild = convention.structure.rebuilder()
        self.only_outputs = all(result.source == "output" for result in convention.results)
        buffers = call.program.executable.buffers
        has_rank_0 = any(x.kind == "output" and not x.shape for x in buffers)
        self.gives_scalars = has_rank_0 and call.kind in (NUMPY, OTHER)

    def run(self, given: Arguments) -> Any:
        scalars = self.scalars(given.floats) if self.scalars else ()
        outputs = self.call.run(given.arrays, given.addresses, scalars)
        if self.gives_scalars:
            outputs = [x[()] if type(x) is np.ndarray and not x.shape else x for x in outputs]
        if self.only_outputs:
            return self.rebuild(outputs)
        results = self.convention.results
        return self.rebuild([x.find(outputs, given.arrays, given.floats) for x in results])
