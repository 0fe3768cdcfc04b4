"""Choosing for sizes that vary.

A scheduler's rules are written for numbers. So it asks which *bucket* a size is in, which is a
guard or two, and decides for a *hint* that stands for the bucket. The kernel then tests against
the true size, which it takes as a parameter.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from refuse import index as ix, ir, sizes as sz
from refuse.index import Div, Var
from refuse.kernel import Target
from refuse.sched.common.memory import Access

# Where the rows matter at all, it is whether they are enough to fill the device.
ROW_COUNTS = (2, 32, 256, 1024, 8192, 1 << 18)
# Below this many elements, the launch takes longer than a less perfect kernel can lose.
SMALL = 1 << 22

# A row has room for its bucket's widest, and the idle part of that room is computed on too. So the
# steps are finer where there is more arithmetic for each byte.
_STREAMED = tuple(1 << k for k in range(20, 50, 3))
_HALFWAY = tuple(3 * n for n in ix.powers(128, 1 << 14))
_IN_CLUSTERS = (1 << 18, 1 << 19)
COARSE_WIDTHS = (32, 256, 2048, 1 << 14, 1 << 17, *_STREAMED)
WIDTHS = (32, 128, *ix.powers(256, 1 << 17), *_STREAMED)
FINE_WIDTHS = tuple(sorted([*WIDTHS, 8, 64, *_HALFWAY, *_IN_CLUSTERS]))
PACKED_WIDTHS = (2, 4, 6, 8, 12, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128)
CPU_WIDTHS = (4, *(1 << k for k in range(16, 52, 4)))

NARROW = 1 << 30  # elements: with a block's overhang, their addresses fit in 32 bits


def at_least(size: int, steps: Sequence[int]) -> int:
    """The last of the `steps` that a size reaches, or the first. A fixed size stands for itself."""
    return steps[bisect_right(steps, size, lo=1) - 1] if sz.varies(size) else size


def at_most(size: int, steps: Sequence[int]) -> int:
    """The first of the `steps` that a size does not pass, or the last."""
    return steps[bisect_left(steps, size, hi=len(steps) - 1)] if sz.varies(size) else size


def rows_hint(row: Var, target: Target) -> Var:
    """The variable for which to decide: `row` itself, unless its extent varies."""
    if target.has.serial:
        return large_hint(row)
    return Var("bucket", at_least(row.extent, ROW_COUNTS)) if sz.varies(row.extent) else row


def large_hint(var: Var) -> Var:
    """For a choice that is not worth a guard."""
    return Var("bucket", sz.estimate(var.extent)) if sz.varies(var.extent) else var


def width_hint(col: Var, target: Target, steps: Sequence[int] = WIDTHS) -> Var:
    """Registers and shared memory are sized by this hint, so it is never too narrow."""
    steps = CPU_WIDTHS if target.has.serial else steps
    return Var("bucket", at_most(col.extent, steps)) if sz.varies(col.extent) else col


def guard_alignment(accesses: Sequence[Access], lanes: int, *extents: int) -> None:
    """Ask whether the sizes in some addresses are whole vectors, until one is not.

    The `extents` are of rows that are reduced or scanned. A long one can be peeled. One that is
    short, or comes in pieces, has to make do with half a vector.
    """
    terms = [term for access in accesses for term in access.address.terms]
    pieces = [atom.divisor for atom, _ in terms if isinstance(atom, Div)]
    pieces += [n for n in extents if sz.most(n) <= PACKED_WIDTHS[-1]]
    for sizes in (pieces, extents, [k for _, k in terms]):
        for size in sorted(filter(sz.varies, sizes), key=lambda size: abs(sz.rank(size))):
            if size % lanes == 0:
                continue
            may_halve = bool(extents) and sizes is pieces and lanes >= 4
            if not may_halve or size % (lanes // 2):
                return
            lanes //= 2


def guard_index_width(graph: ir.Graph) -> None:
    """Ask whether the arrays are narrow. If so, bounds will show that indices fit in 32 bits."""
    spans = (ix.span(x.shape, x.strides) for x in graph.inputs)
    sizes = [*(node.size for node in graph.nodes), *(span.stop - span.start for span in spans)]
    for size in sorted(dict.fromkeys(filter(sz.varies, sizes)), key=sz.rank, reverse=True):
        if size > NARROW:
            return
