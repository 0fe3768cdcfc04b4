"""Which steps a tile of rows must visit, and which of them need no mask.

Each comparison of a mask is an inequality in the row and the column. Bounding it over a tile's rows
gives two spans of steps: where it may hold, and where it must.
"""

from typing import Any, NamedTuple

import numpy as np

from refuse import index as ix, sizes as sz
from refuse.index import ZERO, Div, Index, Var, ceil_div
from refuse.sched.chain.masks import (
    LARGEST_LIMIT,
    Bound,
    Masks,
    greatest,
    indices_of,
    least,
    reckon,
)
from refuse.sched.matmul.problem import Frame

MOST_SAMPLES = 1 << 16  # tiles of rows


class Span(NamedTuple):
    """The steps from `low` up to `high`."""

    low: Bound
    high: Bound

    def within(self, other: "Span") -> "Span":
        return Span(greatest(self.low, other.low), least(self.high, other.high))

    def hull(self, other: "Span") -> "Span":
        return Span(least(self.low, other.low), greatest(self.high, other.high))


Spans = tuple[Span, Span]  # where a condition may hold, and where it must


class Reach(NamedTuple):
    down: Var  # the tile of rows, in whose terms the spans are
    visited: Span
    whole: Span
    share: float = 1.0  # of all steps, that are visited; a guess, if there are limits
    most_masked: int | None = None  # steps of one tile, if that is known
    is_even: bool = True  # whether all tiles take about as long


def reach_of(masks: Masks, frame: Frame, rows: int, cols: int) -> Reach:
    (z, m, n), down = frame, Var("down", ceil_div(frame.m.extent, rows))
    steps = ceil_div(n.extent, cols)
    full = Span(ZERO, ZERO + n.extent // cols)  # the last step may be ragged
    if not masks.keeping:
        ragged = 0 if sz.is_multiple(n.extent, cols) else 1
        return Reach(down, Span(ZERO, ZERO + steps), full, most_masked=ragged)
    own = down.index * rows, down.index * rows + (min(rows, sz.most(m.extent)) - 1)
    visited, whole = reckon(masks.condition, lambda x: _spans(x, frame, own, cols), _joined)
    whole = whole.within(full)

    def sampled(bound: Bound) -> Any:
        """For each tile, with each limit at either end of the row."""
        at = {down: np.arange(min(sz.estimate(down.extent), MOST_SAMPLES))}
        for k, var in enumerate(masks.limits.values()):
            is_at_end = np.c_[: 1 << len(masks.limits)] >> k & 1
            at[var] = LARGEST_LIMIT + is_at_end * sz.estimate(n.extent)
        found = reckon(bound, lambda x: x.at(at, sz.estimate), lambda op, *x: getattr(np, op)(*x))
        return np.clip(found, 0, sz.estimate(steps))

    low, high, start, stop = map(sampled, (*visited, *whole))
    counts = np.atleast_2d(np.maximum(high - low, 1))
    masked = counts - np.maximum(np.minimum(stop, high) - np.maximum(start, low), 0)
    leaves = indices_of(masks.condition)
    is_fixed = not (sz.varies(m.extent) or sz.varies(n.extent) or any(map(_varies, leaves)))
    is_fixed = is_fixed and not (masks.limits or any(x.uses(z) for x in leaves))
    is_exact, means = is_fixed and down.extent <= MOST_SAMPLES, counts.mean(1)
    share, is_even = means.max() / sz.estimate(steps), (means > 0.8 * counts.max(1)).all()
    most = int(masked.max()) if is_exact else None
    return Reach(down, visited, whole, float(share), most, bool(is_even))


def _spans(index: Index, frame: Frame, rows: tuple[Index, Index], cols: int) -> Spans:
    """Of `index >= 0`, between a first row and a last."""
    (_, m, n), steps = frame, ceil_div(frame.n.extent, cols)
    terms = [(atom, k) for atom, k in index.terms if n in atom.variables]
    low, high = (_extreme(index - Index(tuple(terms)), m, *rows, best) for best in (False, True))
    end, unknown = ZERO + steps, (Span(ZERO, ZERO + steps), Span(ZERO, ZERO))
    if not terms:  # all steps or none
        return Span(ZERO, (high + 1) * sz.most(steps)), Span(ZERO, (low + 1) * sz.most(steps))
    (atom, k), *more = terms
    inner, unit = (atom.numerator, atom.divisor) if isinstance(atom, Div) else (ix.of(atom), 1)
    if more or sz.varies(k) or (inner - n.index).terms:
        return unknown
    if k > 0:  # from some column on
        may, must = ((bound // k) * -unit - inner.const for bound in (high, low))
        return Span(may // cols, end), Span((must + (cols - 1)) // cols, end)
    may, must = ((bound // -k + 1) * unit - inner.const for bound in (high, low))
    return Span(ZERO, (may + (cols - 1)) // cols), Span(ZERO, must // cols)


def _joined(op: str, first: Spans, second: Spans) -> Spans:
    (may, must), (may_too, must_too) = first, second
    if op == "minimum":
        return may.within(may_too), must.within(must_too)
    have_no_gap = must.low == must_too.low or must.high == must_too.high
    moving = must if must.low != ZERO else must_too  # either would be right
    return may.hull(may_too), must.hull(must_too) if have_no_gap else moving


def _varies(index: Index) -> bool:
    numbers = index.const, *(k for _, k in index.terms)
    if any(map(sz.varies, numbers)):
        return True
    quotients = (atom for atom, _ in index.terms if isinstance(atom, Div))
    return any(sz.varies(x.divisor) or _varies(x.numerator) for x in quotients)


def _extreme(index: Index, var: Var, first: Index, last: Index, best: bool) -> Index:
    """A bound on the index while `var` runs from `first` to `last`: from above if `best`."""
    total = ZERO + index.const
    for atom, k in index.terms:
        rises = best == (k > 0)
        if isinstance(atom, Div) and var in atom.variables:
            total += _extreme(atom.numerator, var, first, last, rises) // atom.divisor * k
        else:
            total += ((last if rises else first) if atom == var else ix.of(atom)) * k
    return total
