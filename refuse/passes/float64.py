"""What is float64 only by accident is computed in f32.

NumPy makes float64 of `x * np.sqrt(2)` and of `np.where(mask, 1.0, 0.1)`, although f32 holds all
the data. Both passes give such a value a twin in f32. One uses the twin wherever the value ends in
16 bits, and the other everywhere, for a device that has no float64.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, F32, F64, U32, holds_exactly, is_float, is_half
from refuse.errors import DTypeError
from refuse.graph.build import cast
from refuse.ir import New, Node, is_op
from refuse.ops import DISCONTINUOUS

EXACT = 2**24  # f32 holds every integer up to here
_CONVERSIONS = ("cast", "coerce", "promote")
_F32 = np.finfo(F32)


def undo_accidental_float64(graph: ir.Graph) -> ir.Graph:
    """The graph with each `coerce` and `promote` a plain cast, the latter bypassed to 16 bits.

    With ml_dtypes 0.5, `np.where(mask, x, -np.inf)` makes float64 of a bfloat16 `x`, and all that
    follows is float64 too. Where such a value is cast back to 16 bits, we compute it in f32 like
    any other 16-bit value. A float64 that the user asked for, or gets to see, is left alone.
    """
    if not any(is_op(node, "coerce", "promote") for node in graph.nodes):
        return graph
    twins: dict[Node, Node] = {}  # in f32, for the float64 values that can have one
    accidents: set[Node] = set()

    def rule(node: Node, new: New) -> Node:
        if is_op(node, "coerce"):
            return cast(new(node.operands[0]), F64)
        if is_op(node, "promote"):
            kept = cast(new(node.operands[0]), F64)
            twins[node] = cast(new(node.operands[0]), F32)
            accidents.add(node)
            return kept
        if is_op(node, "cast") and is_half(node.dtype) and node.operands[0] in accidents:
            return cast(twins[node.operands[0]], node.dtype)
        kept, wide = ir.rebuilt(node, new), [x for x in node.operands if x.dtype == F64]
        ready = node.dtype == F64 and all(x in twins for x in wide)
        if ready and (twin := _twin(node, {x: twins.get(x, new(x)) for x in node.operands})):
            twins[node] = twin
            if accidents.intersection(wide):
                accidents.add(node)
        return kept

    return ir.rewrite(graph, rule)


def _twin(node: Node, operands: dict[Node, Node]) -> Node | None:
    match node:
        case ir.Constant():
            return _f32_literal(node)
        case ir.Scalar():
            return cast(node, F32)
        case ir.Pointwise(op, args) if op != "cast" and op not in DISCONTINUOUS:
            return replace(node, args=tuple(operands[x] for x in args), type=F32)
        case ir.Pointwise() | ir.Input():
            return None
    return ir.rebuilt(node, operands.__getitem__)


def _f32_literal(node: ir.Constant) -> Node | None:
    """The nearest f32, unless the number lies beyond their range."""
    size = abs(node.value)
    if np.isfinite(size) and size and not float(_F32.tiny) <= size <= float(_F32.max):
        return None
    return replace(node, value=float(F32.type(node.value)), type=F32)


def without_float64(graph: ir.Graph, device: str) -> ir.Graph:
    """An accident keeps its dtype. Any other float64 can only be moved, or converted to f32."""
    if not any(node.dtype == F64 for node in graph.nodes):
        return graph
    twins: dict[Node, Node] = {}  # in f32, for each accident
    causes: dict[Node, Node] = {}  # of each true float64

    def rule(node: Node, new: New) -> Node:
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


def _accident(node: Node, new: New) -> Node | None:
    """The f32 twin of a float64 that is made from no other, unless the user has asked for that."""
    if isinstance(node, ir.Constant):
        return _f32_literal(node)
    if isinstance(node, ir.Input) and node.literals:
        fits = all(_f32_literal(ir.Constant(number, F64)) for number in node.literals)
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
    elif source == U32 and any(is_op(x, "philox") for x in ir.ancestors([cause])):
        why = "a random draw is float64"
        hint = "use random or standard_normal, with dtype=np.float32"
    elif _is_filled(cause):
        why, hint = "a filled array, such as np.zeros, is float64", "give it dtype=np.float32"
    else:
        why = f"{source} becomes float64{place}"
        hint = f"convert the {source} array with .astype(np.float32), and ask for no float64"
    message = f"{device} cannot compute in float64, which this line needs since {why}"
    return DTypeError(message, hint=hint, where=node.origin)
