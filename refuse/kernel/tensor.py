"""The statements of kernel IR that drive tensor cores.

Sums lie in registers as *fragments* of 16 x 8. Thread `t` of a warp holds four values of each: in
rows `t // 4` and `t // 4 + 8`, the columns `2 * (t % 4)` and the next.
"""

import math
from dataclasses import dataclass

from refuse.dtypes import DType
from refuse.kernel.statements import Buffer, Registers, Statement, Value

WARPGROUP = 128  # threads that multiply 64 rows of a tile together
ROW_BYTES = 128  # the depth of one step of a tile's loop, and the width of every box


def consumers(block: int) -> int:
    """How many threads multiply. The last warpgroup, which may be a single warp, fetches."""
    return (block - 1) // WARPGROUP * WARPGROUP


@dataclass(eq=False, slots=True)
class LoadMatrices(Statement):
    """A warp loads four matrices of 8 x 8 16-bit items from shared memory, a word per thread each.

    Thread `t` gives the index of row `t % 8` of matrix `t // 8`. It gets items `2 * (t % 4)` and
    the next, of row `t // 4` of each matrix or of its transpose.
    """

    result: Value
    buffer: Buffer
    index: Value
    transposed: bool


@dataclass(eq=False, slots=True)
class Mma(Statement):
    """A warp computes the fragment `c + a @ b`, 32 bytes deep, from words that hold `dtype`.

    The four matrices of `a` are its upper and lower rows for the first 16 bytes of k, then for the
    second. The two of `b` have a row per column. float32 is multiplied as TF32.
    """

    result: Value
    a: Value
    b: Value
    c: Value
    dtype: DType


@dataclass(frozen=True, eq=False, slots=True)
class TensorMap:
    """How TMA sees part of a buffer. Axes come fastest first, and strides count items.

    It moves boxes of `rows` rows of ROW_BYTES. In shared memory, the 16-byte chunk `c` of row `r`
    lies at `c ^ (r % 8)`. Outside `sizes`, it reads zeros and writes nothing.
    """

    buffer: Buffer
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    rows: int

    @property
    def box(self) -> tuple[int, ...]:
        return (ROW_BYTES // self.buffer.dtype.itemsize, self.rows, *[1] * (len(self.sizes) - 2))


@dataclass(eq=False, slots=True)
class Box:
    map: TensorMap
    corner: tuple[Value, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.map.box) * self.map.buffer.dtype.itemsize


@dataclass(eq=False, slots=True)
class ForTiles(Statement):
    """for counter in range(block, count, stride): body, which holds one `Multiply`.

    All warpgroups but the last run the body. The last one runs ahead, fetching operands.
    """

    counter: Value
    count: Value
    stride: Value
    body: list[Statement]


@dataclass(eq=False, slots=True)
class Multiply(Statement):
    """A tile's whole loop over k. `sums` hold its fragments after `AwaitProduct`.

    Each operand is a stack of boxes, which move along k by ROW_BYTES in each of the `steps`. That
    is their first axis if they are `along_k`, and otherwise their second. Warp `w` makes rows
    `16 * w` to `16 * w + 15`. The operands wait in `ring`, which has room for several steps.
    """

    sums: Registers
    a: tuple[Box, ...]
    b: tuple[Box, ...]
    along_k: tuple[bool, bool]
    steps: Value
    ring: Buffer
    stages: int


@dataclass(eq=False, slots=True)
class AwaitProduct(Statement):
    pass


@dataclass(eq=False, slots=True)
class StoreBox(Statement):
    """A warp starts to copy a box, which it has laid out from `buffer[index]`, to global memory."""

    box: Box
    buffer: Buffer
    index: Value


@dataclass(eq=False, slots=True)
class AwaitBoxes(Statement):
    """A warp waits until all but its last `pending` boxes have left shared memory."""

    pending: int
