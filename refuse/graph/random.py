"""Random numbers. Each element is a function of a uint64 seed and offset, and of its position.

So a kernel may compute an element anywhere, or twice, and every device gives the same numbers.
The parameters of a distribution have the dtype that `dtype` is computed in.
"""

import math
from collections.abc import Sequence

from refuse import ir
from refuse.dtypes import F64, U32, U64, DType, is_float, widened
from refuse.errors import DTypeError, ShapeError
from refuse.graph.build import cast, equal, reshape, where
from refuse.graph.formulas import log, sqrt
from refuse.ir import Node, Shape, pointwise

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(counter: Sequence[Node], key: Sequence[Node]) -> list[Node]:
    """Philox4x32-10, of Salmon and others: four random words, from four of counter, two of key."""
    words = list(counter)
    for _ in range(10):
        low0, high0 = _halves(cast(words[0], U64) * _MULTIPLIERS[0])
        low1, high1 = _halves(cast(words[2], U64) * _MULTIPLIERS[1])
        words = [high1 ^ (words[1] ^ key[0]), low1, high0 ^ (words[3] ^ key[1]), low0]
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return words


def _halves(x: Node) -> list[Node]:
    return [cast(x, U32), cast(x >> 32, U32)]


def _fractions(shape: Shape, seed: Node, offset: Node, dtype: DType) -> list[Node]:
    """Two independent arrays, uniform in [0, 1), in the dtype that `dtype` is computed in."""
    if not is_float(dtype):
        raise DTypeError(f"random numbers must be floats, not {dtype}")
    if any(n < 0 for n in shape):
        raise ShapeError(f"shape {list(shape)} has a negative size")
    position = cast(reshape(ir.Iota(math.prod(shape)), shape), U64)
    words = philox(_halves(offset) + _halves(position), _halves(seed))

    def leading(word: Node, bits: int, scale: float) -> Node:
        return cast(word >> (32 - bits), widened(dtype)) * (scale / 2**bits)

    if dtype != F64:
        return [leading(word, 24, 1) for word in words[::2]]
    pairs = zip(words[::2], words[1::2], strict=True)
    return [leading(a, 24, 1) + leading(b, 29, 2**-24) for a, b in pairs]


def uniform(low: Node, high: Node, shape: Shape, seed: Node, offset: Node, dtype: DType) -> Node:
    """In [low, high): what rounds up to `high` becomes `low`."""
    fraction, _ = _fractions(shape, seed, offset, dtype)
    result = cast(low + fraction * (high - low), dtype)
    return where(equal(result, cast(high, dtype)), cast(low, dtype), result)


def normal(mean: Node, std: Node, shape: Shape, seed: Node, offset: Node, dtype: DType) -> Node:
    """By the transform of Box and Muller."""
    first, second = _fractions(shape, seed, offset, dtype)
    radius = sqrt(log(1 - first) * -2)
    return cast(mean + radius * pointwise("cos", second * (2 * math.pi)) * std, dtype)
