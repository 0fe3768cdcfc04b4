"""The gradients of two kinds of quotient, for which the plain rule is unstable or slow.

    a / (1 + exp(z))    The plain rule multiplies 0 by the infinity that exp gives for a large z.
    e / total           The divisor serves a whole row, and its cotangent is -sum(g * y) / total.

If the row y goes on into a product o = y @ v, then sum(g * y) equals the same sum over the row of
o, since scaling y scales o. That row is short, and it is all that attention's gradient keeps.
"""

import itertools

from refuse import ir, sizes as sz
from refuse.autodiff.tape import CONVERSIONS, Tape, summed_to
from refuse.dtypes import BF16, F32, is_float
from refuse.graph import build, views
from refuse.graph.build import widen
from refuse.graph.views import number_of, source_axis
from refuse.ir import Node, is_op
from refuse.passes.matmul_operands import stored_base


def divide(node: ir.Pointwise, g: Node, tape: Tape) -> bool:
    """Hands the cotangent on, if the quotient is of one of these kinds."""
    (dividend, divisor), y = node.args, widen(node)
    if sigmoid := _as_sigmoid(divisor):
        one, z = sigmoid
        inverse = 1 / widen(divisor)
        tape.add(dividend, g * inverse)
        tape.add(z, g * y * (inverse * one - 1))
        return True
    if not node.shape or (divisor.shape and not isinstance(divisor, ir.Expand)):
        return False
    total = divisor.operands[0] if divisor.shape else divisor
    number = number_of(total)
    is_literal = number is not None and 1e-30 < abs(number) < 1e30
    inverse = ir.constant(1 / number, g.dtype) if number and is_literal else 1 / widen(total)
    if total in tape.wanted:
        terms = _narrow_terms(node, total, tape) or g * y
        tape.add(total, -summed_to(terms, total.shape) * inverse)
    tape.add(dividend, g * inverse)
    return True


def _as_sigmoid(divisor: Node) -> tuple[float, Node] | None:
    """The `c` and the `z` of `c + exp(z)`."""
    terms = divisor.operands if is_op(divisor, "add") else ()
    for literal, power in zip(terms, terms[::-1], strict=True):
        while ir.is_widening(power):
            power = power.operands[0]
        if is_op(power, "exp") and (number := number_of(literal)) is not None:
            return number, power.operands[0]
    return None


def product_operand(g: Node, product: Node) -> Node:
    """A product of bfloat16 takes its cotangent as bfloat16 too, and so keeps its tensor cores."""
    is_of_bfloat16 = all(stored_base(x).dtype == BF16 for x in product.operands)
    is_promoted = product.dtype == F32 and is_of_bfloat16
    return widen(build.cast(g, BF16)) if is_promoted and stored_base(g).dtype != BF16 else g


def _narrow_terms(node: Node, total: Node, tape: Tape) -> Node | None:
    """`sum(g * y)` along the row, taken from a product that folds it."""
    own = build.with_rank(total, node.ndim).shape
    axes = [axis for axis, n in enumerate(own) if not sz.same(n, node.shape[axis])]
    if not axes:
        return None
    path = [(node, axes[-1])]  # each value on the way to the product, and the axis of its row
    while not isinstance(path[-1][0], ir.Matmul):
        user = _only_user(path[-1][0], tape)
        if user is None or (axis := _scaled_row(user, *path[-1])) is None:
            return None
        path.append((user, axis))
    product, row_axis = path[-1]
    if product not in tape.cotangents or sz.estimate(product.size) >= sz.estimate(node.size):
        return None
    g = product_operand(tape.cotangents[product], product)
    terms = build.reduce("add", widen(g) * widen(_as_kept(product, tape)), (row_axis,))
    for (user, _), (value, axis) in itertools.pairwise(reversed(path)):
        terms = _undone(user, terms, build.replaced(value.shape, axis, 1))
    return build.cast(terms, widen(node).dtype)


def _only_user(node: Node, tape: Tape) -> Node | None:
    users = tape.users[node]
    return users[0] if len(users) == 1 and node not in tape.results else None


def _scaled_row(user: Node, node: Node, axis: int) -> int | None:
    """The axis of the user's row that is scaled whenever the node's is."""
    if isinstance(user, ir.Reshape | ir.Permute):
        return next((k for k in range(user.ndim) if source_axis(user, k) == axis), None)
    if isinstance(user, ir.Matmul):
        return axis if axis == node.ndim - 1 - user.operands.index(node) else None
    is_masked = is_op(user, "where") and 0 in map(number_of, user.operands[1:])
    is_divided = is_op(user, "divide") and user.operands[0] is node
    is_linear = is_masked or is_divided or _is_conversion(user) or is_op(user, "multiply")
    return axis if is_linear else None


def _is_conversion(node: Node) -> bool:
    return is_op(node, *CONVERSIONS) and is_float(node.dtype)


def _as_kept(product: Node, tape: Tape) -> Node:
    """The product as the function goes on to round it, so that it is stored only once."""
    path = [product]
    while isinstance(user := _only_user(path[-1], tape), ir.Reshape | ir.Permute):
        path.append(user)
    if not (user and _is_conversion(user) and user.dtype.itemsize < product.dtype.itemsize):
        return product
    for view in reversed(path[1:]):
        user = _undone(view, user, view.operands[0].shape)
    return build.cast(user, product.dtype)


def _undone(view: Node, x: Node, shape: ir.Shape) -> Node:
    if isinstance(view, ir.Permute):
        return views.unpermute(x, view.axes)
    return build.reshape(x, shape)
