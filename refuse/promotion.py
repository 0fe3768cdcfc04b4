"""Undoing accidental float64.

With ml_dtypes 0.5, `np.where(mask, x, -np.inf)` makes float64 of a bfloat16 `x`, and all that
follows is float64 too. Where such a value is cast back to 16 bits, we compute it in f32 like any
other 16-bit value. A float64 that the user asked for, or gets to see, is left alone.
"""

from dataclasses import replace

import numpy as np

from refuse import ir
from refuse.dtypes import F32, F64, DType, is_half
from refuse.ir import Node, is_op
from refuse.ops import DISCONTINUOUS

_F32 = np.finfo(F32)


def narrow(graph: ir.Graph) -> ir.Graph:
    """The graph with each `promote` a plain cast, and bypassed on the way to 16 bits."""
    nodes = ir.ancestors(output.node for output in graph.outputs)
    if not any(is_op(node, "promote") for node in nodes):
        return graph
    kept: dict[Node, Node] = {}
    twins: dict[Node, Node] = {}  # in f32, for the float64 values that can have one
    accidents: set[Node] = set()
    for node in nodes:
        wide = [x for x in node.operands if x.dtype == F64]
        if is_op(node, "promote"):
            kept[node] = _cast(kept[node.operands[0]], F64, node)
            twins[node] = _cast(kept[node.operands[0]], F32, node)
            accidents.add(node)
        elif is_op(node, "cast") and is_half(node.dtype) and node.operands[0] in accidents:
            kept[node] = _cast(twins[node.operands[0]], node.dtype, node)
        else:
            kept[node] = ir.rebuilt(node, kept.__getitem__) if node.operands else node
            ready = node.dtype == F64 and all(x in twins for x in wide)
            if ready and (twin := _twin(node, {x: twins.get(x, kept[x]) for x in node.operands})):
                twins[node] = twin
                if accidents.intersection(wide):
                    accidents.add(node)
    return replace(graph, outputs=tuple(replace(o, node=kept[o.node]) for o in graph.outputs))


def _cast(value: Node, dtype: DType, like: Node) -> Node:
    return ir.Pointwise("cast", (value,), dtype, origin=like.origin)


def _twin(node: Node, operands: dict[Node, Node]) -> Node | None:
    match node:
        case ir.Constant(value) if not np.isfinite(value) or not value or _in_range(value):
            return replace(node, value=float(F32.type(value)), type=F32)
        case ir.Scalar():
            return _cast(node, F32, node)
        case ir.Pointwise(op, args) if op != "cast" and op not in DISCONTINUOUS:
            return replace(node, args=tuple(operands[x] for x in args), type=F32)
        case ir.Pointwise() | ir.Constant() | ir.Input():
            return None
    return ir.rebuilt(node, operands.__getitem__)


def _in_range(value: float) -> bool:
    return float(_F32.tiny) <= abs(value) <= float(_F32.max)
