"""Building scatters, and what their positions show before any index is known."""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

from refuse import index as ix, ir, sizes as sz
from refuse.dtypes import BOOL, I32, I64, U64
from refuse.graph import build
from refuse.graph.build import Axes
from refuse.index import Index, Var
from refuse.ir import Node, Shape


def flat_positions(shape: Shape) -> Node:
    """Each element's place in C order. Views and gathers of this say where a scatter writes."""
    return build.reshape(ir.Iota(math.prod(shape)), shape)


def scatter(op: str, target: Node, positions: Node, updates: Node, distinct: bool = False) -> Node:
    """The caller may know that the positions are `distinct`."""
    if positions.size == 0:
        return target
    op = op if op == "assign" else build.combiner(op, target.dtype)
    runs = ir.constant(1, I32) if distinct else None
    return ir.Scatter(op, target, positions, build.expand(updates, positions.shape), runs)


def path(positions: Node) -> list[Node]:
    """The views and gathers that lead from an `Iota` to the positions, in that order."""
    steps = []
    while not isinstance(positions, ir.Iota):
        steps.append(positions)
        positions = positions.operands[0]
    return steps[::-1]


def into_argument(output: ir.Output) -> list[ir.Scatter]:
    """The scatters that make this new value of an argument, if nothing else does."""
    chain, node = [], output.node
    while isinstance(node, ir.Scatter):
        chain.append(node)
        node = node.target
    return chain if node is output.overwrites else []


def _repeated(step: Node, source: Node) -> Node:
    """The same view or gather, of another source."""
    _, *others = ir.arguments(step, lambda operand: operand)
    return type(step)(*[source, *others])


def read_at(x: Node, positions: Node) -> Node:
    """`x.flat[positions]`, by the same views and gathers."""
    x = build.flatten(x)
    for step in path(positions):
        x = _repeated(step, x)
    return x


def are_in_range(positions: Node) -> Node:
    """Where every index on the way is within its axis."""
    valid = None
    for step in path(positions):
        if valid:
            valid = _repeated(step, valid)
        for axis in _looked_up(step):
            index, length = step.operands[1 + axis], step.operands[0].shape[axis]
            wide = build.cast(index, I64)
            if index.dtype.kind == "i":
                wide = build.where(build.less(wide, 0), wide + length, wide)
            own = build.less(build.cast(wide, U64), length)
            valid = valid & own if valid else own
    return valid or build.full(positions.shape, True, BOOL)


def _looked_up(step: Node) -> list[int]:
    if not isinstance(step, ir.Gather):
        return []
    found = step.lookups(tuple(var.index for var in ix.variables_of(step.shape)), ())
    return [axis for axis, i in enumerate(found) if isinstance(i, ix.Lookup)]


class Footprint(NamedTuple):
    """The axes of a scatter's updates, by what a step along each does. None has size 1."""

    colliding: Axes  # it may lead to the same element
    indexed: Axes  # those, and any other on which an index depends
    carried: Axes  # the others: it moves on by a fixed stride
    variables: tuple[Var, ...]  # one for each axis
    position: Index


def footprint(node: ir.Scatter) -> Footprint:
    variables = ix.variables_of(node.positions.shape)
    position, entries = node.destination(tuple(var.index for var in variables))
    atoms = [atom for atom, _ in position.terms]
    axes = [axis for axis, var in enumerate(variables) if var.index != ix.ZERO]

    def those(test: Callable[[Var], bool]) -> Axes:
        return tuple(axis for axis in axes if test(variables[axis]))

    apart = set(map(_determining, atoms)) if _keeps_apart(position) else set()
    if node.runs is None:
        colliding = those(lambda var: var not in apart)
    else:
        colliding = (0,) if node.runs.shape else ()
    looked_up = frozenset[Var]().union(*(lookup.variables for lookup in entries))
    strided = those(lambda var: bool(position.stride(var)) and var not in looked_up)
    carried = tuple(axis for axis in strided if axis not in colliding)
    indexed = tuple(sorted({*axes, *colliding} - set(carried)))
    return Footprint(colliding, indexed, carried, variables, position)


def _keeps_apart(position: Index) -> bool:
    """Whether its terms are like digits: if any one changes, then so does the sum."""
    reach = 0
    for atom, k in sorted(position.terms, key=lambda term: abs(sz.rank(term[1]))):
        step = k if sz.least(k) >= 0 else -k
        if sz.least(step - reach) <= 0:
            return False
        reach += step * (atom.high - atom.low)
    return True


def _determining(atom: ix.Atom) -> ix.Atom:
    """The variable that can be told from its value: a looked-up `start + arange(n)` has one."""
    if not (isinstance(atom, ix.Lookup) and len(atom.at) == 1 and len(atom.variables) == 1):
        return atom
    array, _ = cast(tuple[Node, ix.Mask], atom.array)
    (var,) = atom.variables
    moving = [x for x in array.operands if x.shape]
    is_run = ir.is_op(array, "add") and [type(x) for x in moving] == [ir.Iota]
    is_short = sz.least(atom.high - var.high) >= 0  # or else -1 and its twin might both occur
    return var if is_run and is_short and atom.at[0] == var.index else atom
