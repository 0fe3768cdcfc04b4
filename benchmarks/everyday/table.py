"""The table of programs, which the modules of this package fill."""

from collections.abc import Callable
from typing import Any

from benchmarks.cases import Case, Operand
from benchmarks.workloads import Function, Sizes

PROGRAMS: dict[str, dict[str, Case]] = {}  # by name, then by size


def program(
    inputs: Callable[..., list[Operand]],
    full: Sizes,
    other: Sizes,
    small: Sizes,
    suffix: str = "",
    **options: Any,
) -> Callable[[Function], Function]:
    """Add the decorated function to the table. The options are fields of `Case`."""

    def register(function: Function) -> Function:
        name = function.__name__ + suffix
        PROGRAMS[name] = {
            size: Case(name, function, tuple(inputs(*shape)), forms=__package__, **options)
            for size, shape in {"full": full, "other": other, "small": small}.items()
        }
        return function

    return register


def uniform(low: float, high: float, *shape: int) -> Operand:
    return Operand(shape, "float32", between=(low, high))


def u8(*shape: int, below: int = 256) -> Operand:
    return Operand(shape, "uint8", between=(0, below))


def one_f32(*shape: int) -> list[Operand]:
    return [Operand(shape, "float32")]
