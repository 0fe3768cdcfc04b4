"""The kernel IR: the structured program that every thread of a launch runs.

A value is a scalar or a short vector of lanes, assigned once. Where a scalar meets a vector it is
spread over the lanes. Bools live in memory as uint8.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from refuse.concurrency import cached_property
from refuse.dtypes import DType


@dataclass(eq=False, slots=True)
class Value:
    dtype: DType
    lanes: int = 1
    depth: int = 0  # how many loops and branches enclose its definition


@dataclass(eq=False, slots=True)
class Const(Value):
    """A literal. One that is a `size` or a scale may become a parameter, to reuse the kernel."""

    number: Any = 0
    size: bool = False


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory whose valid element indices are `span`.

    Element 0 of a global buffer lies `misalignment` elements past a 16-byte boundary. A shared
    buffer starts `offset` bytes into its block's shared memory.
    """

    name: str
    dtype: DType
    span: range
    misalignment: int = 0
    shared: bool = False
    offset: int = 0
    flag: bool = False  # all who write it write the same, so that is no race
    workspace: bool = False  # it holds the partial results of a split reduction

    @property
    def nbytes(self) -> int:
        return (self.span.stop - self.span.start) * self.dtype.itemsize


@dataclass(eq=False, slots=True)
class Registers:
    """A thread's private array of `count` mutable values."""

    dtype: DType
    lanes: int
    count: int

    def __post_init__(self) -> None:
        assert type(self.count) is int, f"{self.count} registers"


@dataclass(eq=False, slots=True)
class Statement:
    pass


@dataclass(eq=False, slots=True)
class Let(Statement):
    """result = op(*args), for an op of `refuse.ops` or `refuse.kernel.ops`."""

    result: Value
    op: str
    args: tuple[Value, ...]
    no_wrap: bool = False  # of a sum of integers: only then may its terms be widened one by one


@dataclass(eq=False, slots=True)
class Pick(Statement):
    """result[i] = source[lanes[i]]."""

    result: Value
    source: Value
    lanes: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Get(Statement):
    result: Value
    registers: Registers
    slot: Value


@dataclass(eq=False, slots=True)
class Set(Statement):
    registers: Registers
    slot: Value
    value: Value


@dataclass(eq=False, slots=True)
class Load(Statement):
    """result = buffer[index] where `mask` holds; elsewhere it is unspecified.

    A vector index gives each lane its own address. A scalar index gives consecutive elements,
    which a GPU needs aligned and under a scalar mask. Such a vector may hang over an end of the
    buffer: its 16 aligned bytes cannot cross a page or an allocation.
    """

    result: Value
    buffer: Buffer
    index: Value
    mask: Value | None


@dataclass(eq=False, slots=True)
class Store(Statement):
    """buffer[index] = value, indexed as in `Load`; in block `peer` of the cluster, if given."""

    buffer: Buffer
    index: Value
    value: Value
    mask: Value | None
    peer: Value | None = None


@dataclass(eq=False, slots=True)
class AtomicAdd(Store):
    """buffer[index] += value, for one integer in global memory, to which others may add too."""


@dataclass(eq=False, slots=True)
class CopyAsync(Statement):
    """Start copying an aligned vector from global to shared memory; zeros where `mask` fails."""

    destination: Buffer
    to: Value
    buffer: Buffer
    index: Value
    lanes: int
    mask: Value | None


@dataclass(eq=False, slots=True)
class AwaitCopies(Statement):
    """`close` this thread's group of copies, then wait until only `pending` groups are left."""

    pending: int = 0
    close: bool = True


@dataclass(eq=False, slots=True)
class Prefetch(Statement):
    """A hint that buffer[index] will soon be loaded."""

    buffer: Buffer
    index: Value
    mask: Value | None


@dataclass(eq=False, slots=True)
class Shuffle(Statement):
    """result = `value` of the thread whose number is this one's xor `distance`, in one warp."""

    result: Value
    value: Value
    distance: int


@dataclass(eq=False, slots=True)
class Barrier(Statement):
    """Wait for every thread of the scope, and see what they have stored.

    A block may store to its peers only once they run: all say "started" on entry, and wait for
    "peers" before their first such store.
    """

    scope: Literal["warp", "block", "cluster", "started", "peers"]


@dataclass(eq=False, slots=True)
class For(Statement):
    """for counter in range(count): body. An `unrolled` loop has a constant count."""

    counter: Value
    count: Value
    body: list[Statement]
    unrolled: bool


@dataclass(eq=False, slots=True)
class If(Statement):
    condition: Value
    body: list[Statement]


@dataclass(eq=False)
class Kernel:
    """One launch. Its arguments are an address per buffer, then the scalars."""

    name: str
    grid: int
    block: int
    body: list[Statement]
    buffers: list[Buffer]
    written: set[Buffer]
    scalars: list[Value] = field(default_factory=list)
    maps: list[Any] = field(default_factory=list)  # tensor maps, which the back end passes last
    shared_bytes: int = 0
    cluster: int = 1
    min_blocks_per_sm: int = 0  # the occupancy of its launch bounds, which caps registers
    # How many elements of each buffer the kernel owes. The simulator holds it to that.
    promised: dict[Buffer, int] = field(default_factory=dict)

    # Emitters may read these too: an older name, and that no kernel is a library's call.
    resident = property(lambda self: self.min_blocks_per_sm)
    library = None

    @cached_property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    @property
    def parameter_bytes(self) -> int:
        """Each argument has a slot of 8 bytes. Tensor maps have 128, from a multiple of 64."""
        slots = 8 * (len(self.buffers) + len(self.scalars))
        return slots + -slots % 64 + 128 * len(self.maps) if self.maps else slots


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones included, in program order."""
    for statement in body:
        yield statement
        yield from walk(getattr(statement, "body", ()))
