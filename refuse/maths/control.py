"""How a maths function runs: behind a branch, out of line, or in a wider type."""

from collections.abc import Callable
from functools import wraps

from refuse.dtypes import F64, SHORT_NAMES
from refuse.maths.values import Value


def any_lane(condition: Value) -> Value:
    return condition.code.any_lane(condition)


def patched(usual: Value, is_rare: Value, rare: Callable[[], Value]) -> Value:
    """`is_rare.select(rare(), usual)`, where `rare` runs only if some lane needs it."""
    result = usual.code.variable(usual)
    with usual.code.when(any_lane(is_rare)):
        result.set(is_rare.select(rare(), usual))
    return result.get()


def out_of_line(function: Callable[..., Value]) -> Callable[..., Value]:
    """Compile a long function once per module and type, however often it is used."""

    @wraps(function)
    def call(*operands: Value) -> Value:
        code = operands[0].code
        args = code.align(*operands)
        dtype, lanes = args[0].dtype, args[0].lanes
        name = f"refuse_{function.__name__.lstrip('_')}_{SHORT_NAMES[dtype]}x{lanes}"
        return code.subroutine(name, dtype, function, *args)

    return call


def in_f64(function: Callable[..., Value]) -> Callable[..., Value]:
    """Serve f32 operands in f64, if there is one, where speed matters less than precision."""

    @wraps(function)
    def call(*operands: Value) -> Value:
        dtype = operands[0].dtype
        if dtype == F64 or not operands[0].code.machine.has_f64:
            return function(*operands)
        return function(*(x.convert(F64) for x in operands)).convert(dtype)

    return call
