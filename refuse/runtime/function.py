"""A function around an executable: how its floats become scalars, and its outputs results."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from refuse.errors import UnsupportedError, user_line
from refuse.runtime import resizing
from refuse.runtime.arguments import Arguments
from refuse.runtime.arrays import NUMPY, OTHER
from refuse.runtime.call import Call
from refuse.runtime.trees import Structure
from refuse.sizes.formulas import Values, at, has_refs


def real_power(base: Any, exponent: Any) -> Any:
    """Python's `**`, whose result may turn complex in a later call than the traced one."""
    result = base**exponent
    if isinstance(result, complex):
        message = f"({base}) ** {exponent} is complex, which is not supported inside jit"
        raise UnsupportedError(message, hint="np.power gives NaN instead", where=user_line())
    return result


def draw_key(generator: Any) -> int:
    return int(generator.integers(1 << 64, dtype=np.uint64))


class HostStep(NamedTuple):
    """slots[result] = function(*(slots[k] for k in operands)), for an operator or a ufunc."""

    result: int
    function: Callable[..., Any]
    operands: tuple[int, ...]


class HostProgram(NamedTuple):
    """Arithmetic on a call's floats and generators, which fill the first slots."""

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

    @property
    def programs(self) -> list[HostProgram]:
        return [self.scalars, *(x.value for x in self.results if x.source == "host")]

    def with_slots(self, change: Callable[[Sequence[Any]], Iterable[Any]]) -> "Convention":
        """With other first contents for its host programs' slots, among which are the sizes."""

        def changed(program: HostProgram) -> HostProgram:
            return HostProgram(tuple(change(program.rest)), *program[1:])

        results = (
            Result("host", changed(x.value)) if x.source == "host" else x for x in self.results
        )
        return Convention(changed(self.scalars), tuple(results), self.structure)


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
        self.takes_sizes = any(has_refs(*program.rest) for program in convention.programs)

    def resized(self, values: Values, arrays: Sequence[Any]) -> "Function":
        """The function of a variant, for these arrays."""
        call = self.call.resized(values, arrays)
        if not self.takes_sizes:
            return resizing.changed(self, call=call)
        convention = self.convention.with_slots(lambda slots: at(slots, values))
        scalars = convention.scalars if self.scalars else None
        return resizing.changed(self, call=call, convention=convention, scalars=scalars)

    def run(self, given: Arguments) -> Any:
        scalars = self.scalars(given.floats) if self.scalars else ()
        outputs = self.call.run(given.arrays, given.addresses, scalars)
        if self.gives_scalars:
            outputs = [x[()] if type(x) is np.ndarray and not x.shape else x for x in outputs]
        if self.only_outputs:
            return self.rebuild(outputs)
        results = self.convention.results
        return self.rebuild([x.find(outputs, given.arrays, given.floats) for x in results])
