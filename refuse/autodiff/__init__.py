"""Reverse-mode differentiation, from graph to graph.

A value's *cotangent* has its shape and dtype, and says how much the result changes with each of
its elements. The walk goes from the results back to the arguments, and each node's rule hands its
cotangent on to its operands. Rules build ordinary nodes, so a gradient can be differentiated too,
and it is the fuser that decides what is stored for it and what is computed again.
"""

from collections.abc import Sequence

from refuse.autodiff.rules import RULES
from refuse.autodiff.shifts import cancels
from refuse.autodiff.tape import Tape
from refuse.errors import ORIGIN, located
from refuse.graph import build
from refuse.ir import Node


def pull_back(
    results: Sequence[Node], cotangents: Sequence[Node], arguments: Sequence[Node]
) -> list[Node]:
    """The cotangents of the `arguments`, given those of the `results`."""
    tape = Tape(results, arguments)
    for result, cotangent in zip(results, cotangents, strict=True):
        tape.add(result, cotangent)
    for node in reversed(tape.nodes):
        with located(node.origin or ORIGIN.get()):  # a gradient is blamed on the line it is of
            total = tape.total(node)
            if total and node not in tape.arguments and not cancels(node, tape):
                RULES[type(node)](node, total, tape)
    return [tape.cotangents.get(x) or build.full(x.shape, 0, x.dtype) for x in arguments]
