"""The statements of kernel IR that drive tensor cores.

Sums lie in registers as *fragments* of 16 x 8. Thread `t` of a warp holds four values of each: in
rows `t // 4` and `t // 4 + 8`, the columns `2 * (t % 4)` and the next. Each pair is a slot of a
`Registers`, the upper row's first.

A `wgmma` kernel is a `Producer` and its `Consumers`, which meet only at the barriers of `Ring`s.
In a cluster, a stage is empty once the consumers of every block have released it.
"""

import math
from dataclasses import dataclass

from refuse.dtypes import DType
from refuse.kernel.statements import Buffer, Registers, Statement, Value

WARPGROUP = 128  # threads that multiply 64 rows of a tile together
ROW_BYTES = 128  # the width of every box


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
    """A warp adds `a @ b`, 32 bytes deep, to the fragment at `slot` and the next.

    The bits of `a` and `b` are words that hold `dtype`. The four of `a` are its upper and lower
    rows for the first 16 bytes of k, then for the second. The two of `b` have a row per column.
    float32 is multiplied as TF32.
    """

    sums: Registers
    slot: Value
    a: tuple[Value, ...]
    b: Value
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
    tf32: bool = False  # whether it rounds what it loads, as tensor cores would only truncate

    @property
    def box(self) -> tuple[int, ...]:
        return (ROW_BYTES // self.buffer.dtype.itemsize, self.rows, *[1] * (len(self.sizes) - 2))


@dataclass(eq=False, slots=True)
class Box:
    """With a `sender`, all blocks of the cluster want it, and that one fetches it for them all."""

    map: TensorMap
    corner: tuple[Value, ...]
    sender: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.map.box) * self.map.buffer.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Ring:
    """Stages of `stage_bytes` in `buffer`, which are used in turn."""

    buffer: Buffer
    stages: int
    stage_bytes: int


@dataclass(eq=False, slots=True)
class Producer(Statement):
    """One thread of the block's last warpgroup runs the body, ahead of the consumers.

    Given a number of `registers`, each thread of that warpgroup gives up all but so many.
    """

    rings: tuple[Ring, ...]
    barriers: Buffer  # two for each stage: that it is full, and that it is empty
    registers: int
    body: list[Statement]


@dataclass(eq=False, slots=True)
class Consumers(Statement):
    """The other warpgroups run the body, with so many `registers` if that is not 0."""

    registers: int
    body: list[Statement]


@dataclass(eq=False, slots=True)
class Fill(Statement):
    """The producer waits until the next stage is empty, and has TMA stack these boxes in it."""

    ring: Ring
    boxes: tuple[Box, ...]


@dataclass(eq=False, slots=True)
class Acquire(Statement):
    """A consumer waits until the next stage is full."""

    ring: Ring


@dataclass(eq=False, slots=True)
class Release(Statement):
    """A consumer is done with the stage that it acquired last, or `age` stages before that."""

    ring: Ring
    age: int = 0


@dataclass(eq=False, slots=True)
class LoadStage(Statement):
    """result = the vector that lies `offset + step` bytes into the stage that was acquired last.

    The step is a literal once loops are unrolled. Added last, it needs no register of its own.
    """

    result: Value
    ring: Ring
    offset: Value
    step: Value


@dataclass(eq=False, slots=True)
class Turn(Statement):
    """A warpgroup waits to `take` a token that goes round the consumers, or passes it on."""

    take: bool


@dataclass(frozen=True, slots=True)
class SharedMatrix:
    """An operand that starts `offset` bytes into the stage that was acquired last.

    It is made of panels, ROW_BYTES wide and `panel_bytes` apart. Their rows run `along_k`, or else
    there is a row for each k.
    """

    ring: Ring
    offset: int
    along_k: bool
    panel_bytes: int

    def at(self, side: int, k_bytes: int, size: int) -> int:
        """The byte at which an element starts, swizzle aside, if elements have this `size`."""
        row, across = (side, k_bytes) if self.along_k else (k_bytes // size, side * size)
        panel, in_row = divmod(across, ROW_BYTES)
        return self.offset + panel * self.panel_bytes + row * ROW_BYTES + in_row


@dataclass(eq=False, slots=True)
class Wgmma(Statement):
    """Each warpgroup starts to put `a @ b` in `sums`, or to add it if it `accumulates`.

    The product is `depth_bytes` deep. Warp `w` makes rows `16 * w` to `16 * w + 15`. In registers,
    `a` is fragments of 16-bit floats. Until the product is awaited, only others may touch `sums`,
    and `a` and `b` must stay as they are.
    """

    sums: Registers
    a: SharedMatrix | Registers
    b: SharedMatrix
    depth_bytes: int
    dtype: DType
    accumulates: bool


@dataclass(eq=False, slots=True)
class AwaitProducts(Statement):
    """Wait until only the last `pending` products are under way, which completes these `sums`.

    Sums that may be converted to 16 bits at once must be `fenced`.
    """

    pending: int
    sums: tuple[Registers, ...] = ()
    fenced: bool = True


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
