"""Branches and calls for code that works on several lanes at once."""

from collections.abc import Callable
from functools import wraps

from refuse.dtypes import BOOL, SHORT_NAMES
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
