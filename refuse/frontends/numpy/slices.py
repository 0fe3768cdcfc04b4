"""A slice whose ends are traced, such as `p : p + 4`. Its length must not depend on them."""

from collections import Counter
from typing import Any

from refuse import ir, sizes as sz
from refuse.errors import DTypeError
from refuse.frontends.numpy.operands import as_node, holds_tracer
from refuse.frontends.numpy.tracer import unsupported
from refuse.ir import Node
from refuse.passes.simplify import simplify

DEEPEST = 12  # ops that are followed back from an end


def traced_slice(part: slice) -> tuple[Node, int]:
    """Its start, and how far its stop lies past that."""
    hint = "write x[p : p + n] with a known n, or mask with np.arange(len(x)) < p"
    if part.start is None or part.stop is None or holds_tracer(part.step):
        raise unsupported("a slice whose length depends on traced values", hint)
    if part.step is not None and sz.integer(part.step) < 0:
        raise unsupported("a traced slice that runs backwards", "flip it: x[p : p + n][::-1]")
    ends = [as_node(end) for end in (part.start, part.stop)]
    if any(end.shape or end.dtype.kind not in "iu" for end in ends):
        raise DTypeError("the ends of a slice must be integers of rank 0")
    start, stop = (x.node for x in simplify(ir.Graph((), tuple(map(ir.Output, ends)))).outputs)
    gap = _terms(stop, DEEPEST)
    gap.subtract(_terms(start, DEEPEST))
    length = gap.pop(None, 0)
    if any(gap.values()):
        raise unsupported("a slice whose length depends on traced values", hint)
    return ends[0], max(length, 0)


def is_cut_short(start: Node, length: int, size: int, values: dict[Node, int]) -> bool:
    """Whether `values` show that NumPy would give fewer elements than `length`."""
    terms = _terms(start, DEEPEST)
    first = terms.pop(None, 0)
    if not terms.keys() <= values.keys():
        return False
    first += sum(times * values[node] for node, times in terms.items())
    return len(range(size)[first : first + length]) < length


def _terms(node: Node, depth: int) -> Counter[Any]:
    """The integer as a sum of multiples of others. Its constant is filed under None."""
    if isinstance(node, ir.Constant):
        return Counter({None: node.value})
    is_linear = ir.is_op(node, "add", "subtract", "multiply") or ir.is_widening(node)
    if not (depth and is_linear and node.dtype.kind in "iu"):
        return Counter({node: 1})
    first, *others = (_terms(x, depth - 1) for x in node.operands)
    if ir.is_op(node, "subtract"):
        first.subtract(*others)
        return first
    if not ir.is_op(node, "multiply"):
        first.update(*others)
        return first
    number, other = sorted((first, *others), key=lambda terms: set(terms) != {None})
    if set(number) != {None}:
        return Counter({node: 1})
    return Counter({x: times * number[None] for x, times in other.items()})
