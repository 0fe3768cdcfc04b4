"""The decision tree of a compiled function: guards at its branches, and variants at its leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from refuse.sizes.formulas import Formulas, Values, Writer
from refuse.sizes.region import Guard


@dataclass(eq=False)
class Leaf:
    formulas: Formulas  # for the sizes that the variant needs, beyond those of its guards
    variant: Any


@dataclass(eq=False)
class Branch:
    """Tests whether value number `test` is 0, or else whether it is at least 0."""

    formulas: Formulas
    test: int
    is_equality: bool
    sides: list[Branch | Leaf | None]  # for no and for yes; None is yet to be planned
    guard: Guard | None = None  # what it was made from, unless it comes from a file


class Tree:
    def __init__(self, dims: int, root: Branch | Leaf | None = None) -> None:
        self.dims, self.top, self.leaves = dims, [root], 0

    def find(self, values: Values, path: list[Guard] | None = None) -> Leaf | None:
        """The leaf for some Dims. Their list grows to all its values, and `path` to its guards."""
        node = self.top[0]
        while type(node) is Branch:
            node.formulas.extend(values)
            outcome = values[node.test] == 0 if node.is_equality else values[node.test] >= 0
            if path is not None and node.guard:
                path.append(node.guard._replace(outcome=outcome))
            node = node.sides[outcome]
        if isinstance(node, Leaf):
            node.formulas.extend(values)
            return node
        return None

    def graft(self, guards: Sequence[Guard], make: Callable[[Writer], Any]) -> None:
        """Add a variant. Its guards start with those of the branches that lead to its place."""
        writer, sides, side = Writer(self.dims), self.top, 0
        for guard in guards:
            test, formulas = writer.slot(guard.size), writer.take()
            branch = sides[side] or Branch(formulas, test, guard.is_equality, [None, None], guard)
            assert isinstance(branch, Branch) and branch.formulas.steps == formulas.steps
            sides[side] = branch
            sides, side = branch.sides, guard.outcome
        variant = make(writer)
        sides[side] = Leaf(writer.take(), variant)
        self.leaves += 1
