"""For a device that has no float64: what is float64 only by accident is computed in f32.

NumPy makes float64 of `x * np.sqrt(2)` and of `np.where(mask, 1.0, 0.1)`, although f32 holds all
the data. Such a value keeps its dtype, and arithmetic on it has the precision of f32. Any other
float64 can only be moved, or converted to f32, and arithmetic on it is refused.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, F32, F64, holds_exactly, is_float
from refuse.errors import DTypeError
from refuse.graph.build import cast
from refuse.ir import Node, is_op
from refuse.passes.precision import f32_literal

EXACT = 2**24  # f32 holds every integer up to here
_CONVERSIONS = ("cast", "coerce", "promote")


def without_float64(graph: ir.Graph, device: str) -> ir.Graph:
    if not any(node.dtype == F64 for node in graph.nodes):
        return graph
    twins: dict[Node, Node] = {}  # in f32, for each accident
    causes: dict[Node, Node] = {}  # of each true float64

    def rule(node: Node, new: Callable[[Node], Node]) -> Node:
        wide = [x for x in node.operands if x.dtype == F64]
        if not wide and node.dtype != F64:
            return ir.rebuilt(node, new)
        if not wide:
            twin = _accident(node, new)
        elif all(x in twins for x in wide) and not (is_op(node, "bitcast") or _is_filled(node)):
            twin = _in_f32(node, lambda x: twins.get(x) or new(x))
        else:
            twin = None
        if twin and node.dtype != F64:
            return twin
        if twin:  # moving a number does not round it, in case a true float64 takes it
            twins[node] = twin
            return ir.rebuilt(node, new) if _only_moves(node) else cast(twin, F64)

        causes[node] = next((causes[x] for x in wide if x in causes), node)
        if not wide and is_op(node, *_CONVERSIONS) and holds_exactly(F32, node.operands[0].dtype):
            return cast(cast(new(node.operands[0]), F32), F64)
        if node.size and not _only_moves(node):
            raise _refusal(node, causes[node], device)
        return ir.rebuilt(node, new)

    return ir.rewrite(graph, rule)


def _accident(node: Node, new: Callable[[Node], Node]) -> Node | None:
    """The f32 twin of a float64 that is made from no other, unless the user has asked for that."""
    if isinstance(node, ir.Constant):
        return f32_literal(node)
    if isinstance(node, ir.Input) and node.literals:
        fits = all(f32_literal(ir.Constant(number, F64)) for number in node.literals)
        return cast(node, F32) if fits else None
    if isinstance(node, ir.Scalar):
        return cast(node, F32)
    if not (isinstance(node, ir.Pointwise) and node.op in _CONVERSIONS):
        return None
    (source,) = node.operands
    is_number = isinstance(source, ir.Constant | ir.Scalar)
    is_implicit = node.op != "cast" and (is_float(source.dtype) or _is_of_literals(source))
    return cast(new(source), F32) if is_number or is_implicit else None


def _is_filled(node: Node) -> bool:
    """An array such as `np.zeros(n)` may be meant to accumulate in float64."""
    is_uniform = isinstance(node, ir.Expand) and isinstance(node.source, ir.Constant)
    return is_uniform and sz.most(node.size) > 1


def _is_of_literals(node: Node) -> bool:
    """Whether some integers are made of masks and literals alone, as `1 - mask` is, and small."""
    bounds: dict[Node, float] = {}
    for each in ir.ancestors([node]):
        bounds[each] = _bound(each, [bounds[x] for x in each.operands])
    return bounds[node] <= EXACT


def _bound(node: Node, operands: list[float]) -> float:
    if node.dtype.kind != "i":
        return 1 if node.dtype == BOOL else math.inf
    match node:
        case ir.Constant(value):
            return max(sz.most(value), -sz.least(value))
        case ir.Input() if node.literals:
            return max(map(abs, node.literals))
        case ir.Pointwise(op="multiply"):
            return math.prod(operands)
        case ir.Pointwise(op="add" | "subtract"):
            return sum(operands)
        case ir.Pointwise(op="cast" | "where" | "negative") | ir.View() | ir.Copy():
            return max(operands)
    return math.inf


def _in_f32(node: Node, twin: Callable[[Node], Node]) -> Node:
    if is_op(node, "cast"):
        return cast(twin(node.operands[0]), node.dtype)
    if isinstance(node, ir.Pointwise) and node.dtype == F64:
        return replace(node, args=tuple(map(twin, node.args)), type=F32)
    return ir.rebuilt(node, twin)


def _only_moves(node: Node) -> bool:
    if isinstance(node, ir.Pointwise):
        return node.op in ("where", "bitcast") or (node.op == "cast" and node.dtype == F32)
    return not isinstance(node, ir.LOOPS) or ir.op_name(node) == "scatter"


def _refusal(node: Node, cause: Node, device: str) -> DTypeError:
    source = cause.operands[0].dtype if cause.operands else F64
    place = f" at {cause.origin}" if cause.origin and cause.origin != node.origin else ""
    if isinstance(cause, ir.Input):
        name = "a captured array" if cause.name.startswith("captured") else cause.name
        why, hint = f"{name} is float64", "convert it first, with .astype(np.float32)"
    elif isinstance(cause, ir.Constant):
        why, hint = f"{cause.value} is beyond float32's range", "use a number that np.float32 holds"
    elif _is_filled(cause):
        why, hint = "a filled array, such as np.zeros, is float64", "give it dtype=np.float32"
    else:
        why = f"{source} becomes float64{place}"
        hint = f"convert the {source} array with .astype(np.float32), and ask for no float64"
    message = f"{device} cannot compute in float64, which this line needs since {why}"
    return DTypeError(message, hint=hint, where=node.origin)
