"""How a maths function runs: behind a branch, out of line, or in a wider type."""

from collections.abc import Callable
from functools import wraps

from refuse.dtypes import BOOL, F64, SHORT_NAMES
from refuse.llvm.builder import Value, Variable


def any_lane(condition: Value) -> Value:
    if condition.lanes == 1:
        return condition
    name = f"llvm.vector.reduce.or.v{condition.lanes}i1"
    return condition.code.call(name, BOOL, 1, condition)


def patched(usual: Value, is_rare: Value, rare: Callable[[], Value]) -> Value:
    """`is_rare.select(rare(), usual)`, where `rare` runs only if some lane needs it."""
    result = Variable(usual)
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
    """Serve f32 operands with a function of f64, where speed matters less than its precision."""

    @wraps(function)
    def call(*operands: Value) -> Value:
        dtype = operands[0].dtype
        if dtype == F64:
            return function(*operands)
        wide = (x.instruction("fpext", F64) for x in operands)
        return function(*wide).instruction("fptrunc", dtype)

    return call
