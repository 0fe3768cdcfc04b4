"""What nodes leave unchecked, as it would slow tracing: asked of front ends and passes."""

from refuse import ir
from refuse.dtypes import BOOL, SHORT_NAMES, DType, is_float
from refuse.ops import OPS, PREDICATES


def verify(graph: ir.Graph) -> None:
    """Assert that the graph asks nothing of a back end but what the table of ops promises."""
    for node in graph.nodes:
        assert node.dtype in SHORT_NAMES, node
        match node:
            case ir.Input() | ir.Scalar():
                assert node in graph.inputs or node in graph.scalars, node
            case ir.Pointwise(op, args):
                first, *others = {"where": args[1:], "ldexp": args[:1]}.get(op, args)
                assert _takes(op, first.dtype) and all(x.dtype == first.dtype for x in others), op
                converts = op in ("cast", "coerce", "demote", "promote", "bitcast")
                assert converts or node.dtype == (BOOL if op in PREDICATES else first.dtype), op
                assert op != "bitcast" or node.dtype.itemsize == first.dtype.itemsize
            case ir.Reduce(op) | ir.Scan(op):
                assert _takes(ir.ARG_REDUCTIONS.get(op, op), node.source.dtype), (op, node)
            case ir.Gather():
                assert all(index.dtype.kind in "iu" for index in node.indices)
            case ir.Matmul():
                assert node.dtype != BOOL


def _takes(op: str, dtype: DType) -> bool:
    return ("f" if is_float(dtype) else "b" if dtype == BOOL else "i") in OPS[op].kinds
