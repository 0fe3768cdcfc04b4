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
ROW_COUNTS = (2, 64, 1024, 8192, 1 << 17)
# Below this many elements, the launch takes longer than a less perfect kernel can lose.
SMALL = 1 << 22
# A row is kept in room for its bucket's widest. In a large array, less of that should be idle.
WIDTHS = (32, 128, *ix.powers(256, 1 << 17), *(1 << k for k in range(20, 50, 3)))
FINE_WIDTHS = tuple(sorted([*WIDTHS, 8, 64, 384, 768, 1536, 3072, 6144, 12288, 24576, 49152]))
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


def width_hint(col: Var, target: Target, is_large: bool = False) -> Var:
    """Registers and shared memory are sized by this hint, so it is never too narrow."""
    steps = CPU_WIDTHS if target.has.serial else FINE_WIDTHS if is_large else WIDTHS
    return Var("bucket", at_most(col.extent, steps)) if sz.varies(col.extent) else col


def guard_alignment(accesses: Sequence[Access], lanes: int, *extents: int) -> None:
    """Ask whether the sizes in some addresses are whole vectors, until one is not."""
    terms = [term for access in accesses for term in access.address.terms]
    divisors = [atom.divisor for atom, _ in terms if isinstance(atom, Div)]
    for sizes in (extents, divisors, [k for _, k in terms]):
        for size in sorted(filter(sz.varies, sizes), key=lambda size: abs(sz.rank(size))):
            if size % lanes:
                return


def guard_index_width(graph: ir.Graph) -> None:
    """Ask whether the arrays are narrow. If so, bounds will show that indices fit in 32 bits."""
    spans = (ix.span(x.shape, x.strides) for x in graph.inputs)
    sizes = [*(node.size for node in graph.nodes), *(span.stop - span.start for span in spans)]
    for size in sorted(dict.fromkeys(filter(sz.varies, sizes)), key=sz.rank, reverse=True):
        if size > NARROW:
            return
