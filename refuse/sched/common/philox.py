"""The op `philox` in a kernel: lanes whose positions lie in one block share its rounds."""

from refuse.dtypes import U32, U64
from refuse.index import Index, Var
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Value
from refuse.ops import philox_rounds
from refuse.sched.common.pieces import joined


def at_positions(b: Builder, position: Index, lane: Var, seed: Value, offset: Value) -> Value:
    run = _shared_run(position, lane)
    if run == 1:
        return at_values(b, b.index(position), seed, offset)
    first = position.substitute({lane: lane_variable(lane.extent // run).index * run})
    words = _block(b, b.index(first // 4), seed, offset)
    if run == 2:
        is_upper = b.mask(((first // 2) % 2 - 1,))
        words = [b.select(is_upper, words[k + 2], words[k]) for k in range(2)]
    takers = [{k: k // run for k in range(start, lane.extent, run)} for start in range(run)]
    return joined(b, list(zip(words, takers, strict=True)), lane.extent)


def at_values(b: Builder, position: Value, seed: Value, offset: Value) -> Value:
    """Each lane computes a whole block, and takes one word."""

    def has(bit: int) -> Value:
        own = b.let("bitwise_and", b.cast(position, U32), b.const(bit, U32))
        return b.let("not_equal", own, b.const(0, U32))

    w, x, y, z = _block(b, b.let("right_shift", position, b.const(2, position.dtype)), seed, offset)
    return b.select(has(2), b.select(has(1), z, y), b.select(has(1), x, w))


def _shared_run(position: Index, lane: Var) -> int:
    """How many lanes in a row are sure to lie in one block."""
    first = position - lane.index
    if first.per_lane:
        return 1
    return next(n for n in (4, 2, 1) if lane.extent % n == 0 and first.is_multiple_of(n))


def _block(b: Builder, number: Value, seed: Value, offset: Value) -> list[Value]:
    def halves(x: Value) -> list[Value]:
        if x.dtype.itemsize == 4:
            return [b.cast(x, U32), b.const(0, U32)]
        return [b.cast(x, U32), b.cast(b.let("right_shift", b.cast(x, U64), b.const(32, U64)), U32)]

    def apply(op: str, x: Value, y: Value | int) -> Value:
        return b.let(op, x, y if isinstance(y, Value) else b.const(y, U32))

    return philox_rounds(halves(offset) + halves(number), halves(seed), apply)
