"""Online softmax and Welford's variance: a reduction that need not wait for another.

A variance waits for the mean, and a softmax's sum for the maximum. If the row is not at hand in
registers, that wait costs a second trip to memory or a second exchange between blocks.
"""

from refuse import ir, sizes as sz
from refuse.dtypes import F32, is_half
from refuse.fusion.placement import IterationSpace, Role, ScheduledStage
from refuse.ir import Element, is_op
from refuse.sched.reduction.accumulators import Accumulator, OnlineSoftmax, Welford
from refuse.sched.view import SegmentView


def as_online(
    view: SegmentView, space: IterationSpace, member: ScheduledStage
) -> tuple[Accumulator, Element] | None:
    """The online form of `member`, and the element that it reduces, if it has one."""

    def plain(element: Element) -> Element:
        """The element behind the views and casts that leave its value as it is."""
        while computed(element) and _keeps_value(element.node):
            (element,) = view.needs(element)
        return element

    def computed(element: Element) -> bool:
        node = element.node
        return not (view.is_loaded(node) or (is_half(node.dtype) and view.is_rounded(node)))

    def operands(element: Element | None, op: str) -> list[Element] | list[None]:
        if element and computed(element) and is_op(element.node, op):
            return [plain(needed) for needed in view.needs(element)]
        return [None, None]

    def reduces(result: Element | None, op: str, x: Element | None) -> bool:
        other = space.members.get(result.node) if result and computed(result) else None
        if other is None or other.role is not Role.ROW:
            return False
        return _op(other.node) == op and plain(other.source) == x

    if _op(member.node) != "add" or member.role is not Role.ROW:
        return None
    term = plain(member.source)
    x, peak = operands(operands(term, "exp")[0], "subtract")
    if x and reduces(peak, "maximum", x):
        return OnlineSoftmax("add", member.node.dtype, wide=view.target.wide_sums), x
    deviation, again = operands(term, "multiply")
    x, mean = operands(deviation, "subtract")
    total, count = operands(mean, "divide")
    whole = count is not None and _is_number(count.node, space.col.extent)
    if x and deviation == again and whole and reduces(total, "add", x):
        return Welford("add", member.node.dtype, wide=view.target.wide_sums), x
    return None


def _is_number(node: ir.Node, size: int) -> bool:
    if not sz.varies(size):
        return isinstance(node, ir.Constant) and node.value == node.dtype.type(size)
    exact = node.operands[0] if is_op(node, "cast") else node
    return isinstance(exact, ir.Constant) and sz.same(exact.value, size)


def _op(node: ir.Node) -> str | None:
    return node.op if isinstance(node, ir.Reduce) else None


def _keeps_value(node: ir.Node) -> bool:
    """Whether the node is the same f32 register as its operand."""
    widens = is_op(node, "cast") and is_half(node.operands[0].dtype) and node.dtype == F32
    return widens or is_op(node, "demote") or isinstance(node, ir.View | ir.Copy)
