"""Random numbers. Each element is a function of a seed, an offset and its own position.

So a kernel may compute an element anywhere, or twice, and every device gives the same numbers.
"""

import math
import sys
from collections.abc import Callable, Sequence

import numpy as np

from refuse import ir
from refuse.dtypes import F32, F64, U32, U64, DType, is_float, widened
from refuse.errors import DTypeError, ShapeError
from refuse.frontends.nvfuser.movement import rank_of_shape
from refuse.frontends.nvfuser.promotion import Number, Value, typed
from refuse.frontends.nvfuser.table import Sizes, op
from refuse.graph import build
from refuse.graph.build import cast
from refuse.ir import Node, pointwise

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(counter: Sequence[Node], key: Sequence[Node]) -> list[Node]:
    """Philox4x32-10, of Salmon and others: four random words, from four of counter, two of key."""

    def mixed(a: Node, b: Node, c: Node) -> Node:
        return pointwise("bitwise_xor", a, pointwise("bitwise_xor", b, c))

    words = list(counter)
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _halves(pointwise("multiply", cast(word, U64), multiplier))
            for word, multiplier in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        words = [mixed(high1, words[1], key[0]), low1, mixed(high0, words[3], key[1]), low0]
        key = [pointwise("add", word, step) for word, step in zip(key, _KEY_STEPS, strict=True)]
    return words


def _halves(x: Node) -> list[Node]:
    return [cast(x, U32), cast(pointwise("right_shift", x, 32), U32)]


def _fractions(shape: Sizes, seed: Value, offset: Value, dtype: DType) -> list[Node]:
    """Two independent arrays, uniform in [0, 1), in the type that `dtype` is computed in."""
    if not is_float(dtype):
        raise DTypeError(f"random numbers must be floats, not {dtype}")
    if min(shape, default=0) < 0:
        raise ShapeError(f"shape {shape} has a negative size")
    position = cast(build.reshape(ir.Iota(math.prod(shape)), tuple(shape)), U64)
    words = philox(_halves(typed(offset, U64)) + _halves(position), _halves(typed(seed, U64)))

    def leading(word: Node, bits: int, scale: float) -> Node:
        top = cast(pointwise("right_shift", word, 32 - bits), widened(dtype))
        return pointwise("multiply", top, scale / 2**bits)

    if dtype != F64:
        return [leading(word, 24, 1) for word in words[::2]]
    pairs = zip(words[::2], words[1::2], strict=True)
    return [pointwise("add", leading(a, 24, 1), leading(b, 29, 2**-24)) for a, b in pairs]


def _rescaled(x: Node, start: Node, scale: Node) -> Node:
    return pointwise("add", start, pointwise("multiply", x, scale))


# Where a call gives neither `rng_seed` nor `rng_offset`, both come from `next_state`.


@op("uniform", rank_of_shape)
def uniform(
    minval: Value,
    maxval: Value,
    shape: Sizes,
    *,
    rng_seed: Value,
    rng_offset: Value,
    dtype: DType = F32,
) -> Node:
    fraction, _ = _fractions(shape, rng_seed, rng_offset, dtype)
    low, high = typed(minval, fraction.dtype), typed(maxval, fraction.dtype)
    result = cast(_rescaled(fraction, low, pointwise("subtract", high, low)), dtype)
    rounded_up = pointwise("equal", result, cast(high, dtype))
    return build.where(rounded_up, cast(low, dtype), result)


@op("normal", rank_of_shape)
def normal(
    mean: Value, std: Value, shape: Sizes, *, rng_seed: Value, rng_offset: Value, dtype: DType = F32
) -> Node:
    """By the transform of Box and Muller."""
    first, second = _fractions(shape, rng_seed, rng_offset, dtype)
    logarithm = pointwise("log", pointwise("subtract", 1, first))
    radius = pointwise("sqrt", pointwise("multiply", logarithm, -2))
    cosine = pointwise("cos", pointwise("multiply", second, 2 * math.pi))
    standard = pointwise("multiply", radius, cosine)
    return cast(_rescaled(standard, typed(mean, first.dtype), typed(std, first.dtype)), dtype)


def _standard(draw: Callable[..., Node]) -> Callable[..., Node]:
    def translate(arg: Node, rng_seed: Value, rng_offset: Value) -> Node:
        zero, one = (Number(ir.constant(n, F64)) for n in (0, 1))
        return draw(zero, one, arg.shape, rng_seed=rng_seed, rng_offset=rng_offset, dtype=arg.dtype)

    return translate


op("rand_like")(_standard(uniform))
op("randn_like")(_standard(normal))


def next_state(device: str, draws: int) -> list[int]:
    """A seed and the first of `draws` offsets, from PyTorch's generator, or else from NumPy's."""
    torch = sys.modules.get("torch")
    if torch is None:
        return [int(np.random.randint(2**63, dtype=np.int64)), 0]
    if not (device.startswith("cuda") and torch.cuda.is_available()):
        return [torch.randint(2**63 - 1, (), device="cpu").item(), 0]
    torch.cuda.init()
    generator = torch.cuda.default_generators[torch.device(device).index]
    words = generator.get_offset()  # PyTorch counts words, four to each value of the counter
    generator.set_offset(words + 4 * draws)
    return [generator.initial_seed(), words // 4]
