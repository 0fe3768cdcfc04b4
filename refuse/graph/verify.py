"""What nodes leave unchecked, as it would slow tracing. Tests ask it of front ends and passes."""

from refuse import ir
from refuse.dtypes import BOOL, SHORT_NAMES, DType, is_float
from refuse.ops import OPS


def verify(graph: ir.Graph) -> None:
    """Assert that the graph asks nothing of a back end but what the table of ops promises."""
    for node in graph.nodes:
        assert node.dtype in SHORT_NAMES, node
        match node:
            case ir.Input() | ir.Scalar():
                assert node in graph.inputs or node in graph.scalars, node
            case ir.Pointwise(op, args):
                typed = {"where": args[1:], "ldexp": args[:1]}.get(op, args)
                (dtype,) = {arg.dtype for arg in typed}
                converts = op in ("cast", "demote", "promote", "bitcast")
                assert _takes(op, dtype) and (converts or node.dtype in (dtype, BOOL)), (op, dtype)
            case ir.Reduce(op) | ir.Scan(op):
                assert _takes(ir.ARG_REDUCTIONS.get(op, op), node.source.dtype), (op, node)
            case ir.Gather():
                assert all(index.dtype.kind in "iu" for index in node.indices)
            case ir.Matmul():
                assert node.dtype != BOOL


def _takes(op: str, dtype: DType) -> bool:
    return ("f" if is_float(dtype) else "b" if dtype == BOOL else "i") in OPS[op].kinds
