"""`ml_dtypes` makes float32 of bfloat16 in a product, and beside a Python float.

With `keep_bfloat16` we promote otherwise. Without it, we follow those float32 values to the
products that they reach, since these may lose their tensor cores.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refuse import ir
from refuse.dtypes import BF16, F16, F32, DType, holds_exactly
from refuse.errors import ORIGIN
from refuse.frontends.numpy.recording import Recording, active
from refuse.ir import New, Node


def promotion(ask: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a question to NumPy about dtypes honour `keep_bfloat16`: float16 stands in for it."""

    @functools.wraps(ask)
    def answer(*args: Any, **options: Any) -> Any:
        dtypes = {x for x in (*args, *options.values()) if isinstance(x, np.dtype)}
        if not (active().keep_bfloat16 and BF16 in dtypes and F16 not in dtypes):
            return ask(*args, **options)
        options = {name: _swapped(x, BF16, F16) for name, x in options.items()}
        return _swapped(ask(*_swapped(args, BF16, F16), **options), F16, BF16)

    return answer


def _swapped(value: Any, old: DType, new: DType) -> Any:
    if isinstance(value, tuple):
        return tuple(_swapped(x, old, new) for x in value)
    return new if isinstance(value, np.dtype) and value == old else value


def note_promoted(given: Sequence[Any], converted: Sequence[Node]) -> None:
    """Remembers an op's bfloat16 operands that became float32 though none beside them is wider."""
    pairs = [(old, new) for old, new in zip(given, converted, strict=True) if isinstance(old, Node)]
    if all(holds_exactly(BF16, old.dtype) for old, _ in pairs):
        active().promoted.update(new for old, new in pairs if (old.dtype, new.dtype) == (BF16, F32))


def deliberate(node: Node) -> Node:
    """Remembers a float32 that the user asked for. One within `refuse.nn` is not the user's."""
    origin = ORIGIN.get()
    if node.dtype == F32 and not (origin and origin.call):
        active().deliberate.add(node)
    return node


def mark_promoted_products(graph: ir.Graph, recording: Recording) -> ir.Graph:
    """Says in its origin if a product is float32 by promotion alone, which passes then keep."""
    if not recording.promoted:
        return graph
    promoted, meant = set(recording.promoted), set(recording.deliberate)
    for node in graph.nodes:
        if node.dtype != F32:
            continue
        if _brings_precision(node) or meant.intersection(node.operands):
            meant.add(node)
        if promoted.intersection(node.operands):
            promoted.add(node)
    products = {node for node in promoted - meant if isinstance(node, ir.Matmul)}

    def rule(old: Node, new: New) -> Node:
        if old in products and old.origin:
            return ir.Matmul(*map(new, old.operands), origin=replace(old.origin, is_promoted=True))
        return ir.rebuilt(old, new)

    return ir.rewrite(graph, rule) if products else graph


def _brings_precision(node: Node) -> bool:
    if ir.is_op(node, "cast", "bitcast"):
        return not holds_exactly(BF16, node.operands[0].dtype)
    return isinstance(node, ir.Input)
