"""Einstein summation, as diagonals, sums and matrix products."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from refuse import sizes as sz
from refuse.errors import ArgumentError, ShapeError
from refuse.graph import build, views
from refuse.graph.einsum_order import Label, choose_path, taken
from refuse.ir import Node, broadcast_shape

_SUBSCRIPT = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Term(NamedTuple):
    """An array with a label on each axis."""

    node: Node
    labels: list[Label]

    @property
    def sizes(self) -> dict[Label, int]:
        return dict(zip(self.labels, self.node.shape, strict=True))

    def arranged(self, labels: Sequence[Label]) -> Node:
        """The array with its axes in the order of `labels`, at size 1 where it has no such axis."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        shape = tuple(self.sizes.get(label, 1) for label in labels)
        return build.reshape(views.permute(self.node, order), shape)


def parse(subscripts: str, operands: Sequence[Node]) -> tuple[list[Term], list[Label]]:
    """The labelled operands, and the labels of the result."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(operands):
        raise _invalid(subscripts, f"it names {len(texts)} operands, not {len(operands)}")
    terms = []
    for text, node in zip(texts, operands, strict=True):
        labels = _labels(text, node.ndim - len(text.replace("...", "")))
        if len(labels) != node.ndim:
            raise _invalid(subscripts, f"{text!r} does not fit shape {node.shape}")
        terms.append(Term(node, labels))

    used = [label for term in terms for label in term.labels]
    unnamed = {label for label in used if isinstance(label, int)}
    if not arrow:
        once = [label for label in used if isinstance(label, str) and used.count(label) == 1]
        output = "..." + "".join(sorted(once))
    result = _labels(output, len(unnamed))
    if len(set(result)) < len(result) or not unnamed <= set(result) <= set(used):
        raise _invalid(subscripts, "the output must keep '...', and name input axes at most once")
    return terms, result


def _labels(text: str, unnamed: int) -> list[Label]:
    """An ellipsis stands for `unnamed` axes, numbered from the end so that they broadcast."""
    match = _SUBSCRIPT.fullmatch(text)
    if match is None:
        raise _invalid(text, "only letters and one '...' can label axes")
    before, ellipsis, after = match.groups()
    return [*before, *(range(-unnamed, 0) if ellipsis else ()), *after]


def _invalid(subscripts: str, why: str) -> ArgumentError:
    return ArgumentError(f"invalid einsum subscripts {subscripts!r}: {why}")


def contract(terms: Sequence[Term], result: Sequence[Label], optimize: Any = False) -> Node:
    """Multiplies the terms, summing over labels that `result` lacks. `optimize` is NumPy's."""
    sizes: dict[Label, int] = {}
    for term in terms:
        for label, n in zip(term.labels, term.node.shape, strict=True):
            try:
                (sizes[label],) = broadcast_shape((sizes.get(label, 1),), (n,))
            except ShapeError:
                message = f"axis {label!r} of a product has both size {sizes[label]} and size {n}"
                raise ShapeError(message) from None

    plain = [_without_units(_diagonals(term)) for term in terms]
    return _along_path(plain, set(result), optimize).arranged(result)


def _along_path(terms: Sequence[Term], result: set[Label], optimize: Any = False) -> Term:
    """A step of more than two terms, as NumPy's memory limit leaves, gets a path of its own."""
    if len(terms) <= 2:
        return _left_to_right(terms, result)
    path = choose_path([term.sizes for term in terms], result, optimize)
    if len(path) == 1 and not optimize:
        return _left_to_right(terms, result)
    waiting = list(enumerate(terms))  # numbered, so that a product keeps its operands' sides
    for step in path:
        numbers, factors = zip(*sorted(taken(waiting, step)), strict=True)
        wanted = result.union(*(later.labels for _, later in waiting))
        waiting.append((numbers[0], _along_path(factors, wanted)))
    return waiting[0][1]


def _left_to_right(terms: Sequence[Term], result: set[Label]) -> Term:
    product, *others = terms
    while others:
        term = others.pop(0)
        wanted = result.union(*(later.labels for later in others))
        left = _summed(product, wanted | set(term.labels))
        product = _multiply(left, _summed(term, wanted | set(left.labels)), wanted)
    return _summed(product, result)


def _diagonals(term: Term) -> Term:
    """The term with each label once."""
    node, labels = term
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = [axis for axis, other in enumerate(labels) if other == label][:2]
            if node.shape[pair[0]] != node.shape[pair[1]]:
                raise ShapeError(f"the axes {label!r} of shape {term.node.shape} differ in size")
            node = views.diagonal(node, 0, *pair)
            labels = [other for axis, other in enumerate(labels) if axis not in pair] + [label]
    return Term(node, labels)


def _without_units(term: Term) -> Term:
    """An axis of size 1 broadcasts, just as one that is missing."""
    sizes = {label: n for label, n in term.sizes.items() if not sz.least(n) == sz.most(n) == 1}
    return Term(build.reshape(term.node, tuple(sizes.values())), list(sizes))


def _summed(term: Term, wanted: set[Label]) -> Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in wanted)
    node = build.squeeze(build.reduce("add", term.node, axes), axes)
    return Term(node, [label for label in term.labels if label in wanted])


def _multiply(a: Term, b: Term, wanted: set[Label]) -> Term:
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    depth = [label for label in a.labels if label in b.labels and label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not depth:
        return Term(build.elementwise("multiply", a.arranged(labels), b.arranged(labels)), labels)

    sizes = a.sizes | b.sizes
    outer = [sizes[label] for label in batch]
    m, k, n = (math.prod(sizes[label] for label in group) for group in (rows, depth, columns))
    left = build.reshape(a.arranged(batch + rows + depth), (*outer, m, k))
    right = build.reshape(b.arranged(batch + depth + columns), (*outer, k, n))
    shape = tuple(sizes[label] for label in labels)
    return Term(build.reshape(build.matmul(left, right), shape), labels)
