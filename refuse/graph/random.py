"""Random numbers. Each element is a function of a uint64 seed and offset, and of its position.

So a kernel may compute an element anywhere, or twice, and every device gives the same numbers.
Four neighbours take the four words of one Philox block. An element that needs several words takes
each from another *stream*, which has a key of its own.

The parameters of a distribution have the dtype that `dtype` is computed in.
"""

import math

from refuse import ir
from refuse.dtypes import F64, U32, U64, DType, is_float, widened
from refuse.errors import DTypeError, ShapeError
from refuse.graph.build import cast, equal, reshape, where
from refuse.graph.formulas import log, sqrt
from refuse.ir import Node, Shape, pointwise

_STREAM_STEP = 0x9E3779B97F4A7C15  # far apart, so that no stream has the key of a nearby seed


def words(shape: Shape, seed: Node, offset: Node, stream: int = 0) -> Node:
    """Uniform uint32."""
    if any(n < 0 for n in shape):
        raise ShapeError(f"shape {list(shape)} has a negative size")
    position = cast(reshape(ir.Iota(math.prod(shape)), shape), U64)
    key = seed + stream * _STREAM_STEP % 2**64 if stream else seed
    return ir.Pointwise("philox", (position, key, offset), U32)


def fractions(shape: Shape, seed: Node, offset: Node, dtype: DType, stream: int = 0) -> Node:
    """Uniform in [0, 1), in the dtype that `dtype` is computed in. A float64 takes two streams."""
    if not is_float(dtype):
        raise DTypeError(f"random numbers must be floats, not {dtype}")

    def leading(stream: int, bits: int, scale: float) -> Node:
        top = words(shape, seed, offset, stream) >> (32 - bits)
        return cast(top, widened(dtype)) * (scale / 2**bits)

    coarse = leading(stream, 24, 1)
    return coarse + leading(stream + 1, 29, 2**-24) if dtype == F64 else coarse


def uniform(low: Node, high: Node, shape: Shape, seed: Node, offset: Node, dtype: DType) -> Node:
    """In [low, high): what rounds up to `high` becomes `low`."""
    result = cast(low + fractions(shape, seed, offset, dtype) * (high - low), dtype)
    return where(equal(result, cast(high, dtype)), cast(low, dtype), result)


def standard_normal(shape: Shape, seed: Node, offset: Node, dtype: DType) -> Node:
    """By the transform of Box and Muller, in the dtype that `dtype` is computed in."""
    first, second = (fractions(shape, seed, offset, dtype, stream) for stream in (0, 2))
    return sqrt(log(1 - first) * -2) * pointwise("cos", second * (2 * math.pi))


def normal(mean: Node, std: Node, shape: Shape, seed: Node, offset: Node, dtype: DType) -> Node:
    return cast(mean + standard_normal(shape, seed, offset, dtype) * std, dtype)


def below(count: Node, shape: Shape, seed: Node, offset: Node) -> Node:
    """A uint64 in `range(count)`, where a count of 0 stands for 2**64.

    It is the whole part of `count` times a fraction of 96 bits, so no value's chance is off by
    more than one part in 2**32.
    """
    parts = [cast(words(shape, seed, offset, stream), U64) for stream in range(3)]
    low, high = count & 0xFFFFFFFF, count >> 32
    total = ir.constant(0, U64)
    for part in parts:  # long multiplication, which drops a word at each step
        lower = part * low + (total & 0xFFFFFFFF)
        total = part * high + (total >> 32) + (lower >> 32)
    return where(equal(count, 0), pointwise("left_shift", parts[2], 32) | parts[1], total)
