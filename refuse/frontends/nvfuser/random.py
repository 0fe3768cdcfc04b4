"""Ops that draw random numbers, and where their seed comes from."""

import sys
from collections.abc import Callable

import numpy as np

from refuse import ir
from refuse.dtypes import F32, F64, U64, DType, widened
from refuse.frontends.nvfuser.movement import rank_of_shape
from refuse.frontends.nvfuser.promotion import Number, Value, typed
from refuse.frontends.nvfuser.table import Sizes, op
from refuse.graph import random
from refuse.ir import Node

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
    low, high = typed(minval, widened(dtype)), typed(maxval, widened(dtype))
    seed, offset = typed(rng_seed, U64), typed(rng_offset, U64)
    return random.uniform(low, high, tuple(shape), seed, offset, dtype)


@op("normal", rank_of_shape)
def normal(
    mean: Value, std: Value, shape: Sizes, *, rng_seed: Value, rng_offset: Value, dtype: DType = F32
) -> Node:
    centre, scale = typed(mean, widened(dtype)), typed(std, widened(dtype))
    seed, offset = typed(rng_seed, U64), typed(rng_offset, U64)
    return random.normal(centre, scale, tuple(shape), seed, offset, dtype)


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
