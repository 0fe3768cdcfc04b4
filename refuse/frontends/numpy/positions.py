"""Captured arrays that are functions of position, as formulas.

`np.arange(n)` is no tracer, so NumPy itself computes `j <= i`, and the trace sees only a matrix.
As a formula it takes no memory, and its bounds show which tiles of a product it empties. Every
formula here is checked against all of the array.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refuse import ir
from refuse.dtypes import BOOL, I64, is_float, unsigned
from refuse.graph import build, views
from refuse.ir import Node, Shape

LEAST_SIDE = 16  # a smaller matrix is simply stored


def as_progression(flat: np.ndarray, length: int) -> Node | None:
    if flat.dtype.kind not in "iu":
        return None
    wide = flat.astype(I64, copy=False)
    step = np.diff(wide[:2])[0]
    if (np.diff(wide[:LEAST_SIDE]) != step).any() or (np.diff(wide) != step).any():
        return None
    return build.cast(build.progression(int(wide[0]), int(step), length), flat.dtype)


def as_matrices(
    array: np.ndarray, shape: Shape, store: Callable[[np.ndarray, Shape], Node]
) -> Node | None:
    """A mask with a run in each row, matrices with constant diagonals, or a band."""
    if array.ndim < 2 or min(array.shape[-2:]) < LEAST_SIDE:
        return None
    bits = array.view(unsigned(array.dtype))
    is_one = array.size == array.shape[-2] * array.shape[-1]
    if is_one and (mask := _as_mask(bits.reshape(array.shape[-2:]), array.dtype, shape[-2:])):
        return mask
    if not all((x[..., 1:, 1:] == x[..., :-1, :-1]).all() for x in (bits[..., :2, :], bits)):
        return _banded(store(array, shape), array)
    diagonals = np.concatenate([array[..., :0:-1, 0], array[..., 0, :]], -1)
    if is_one and (line := _as_line(diagonals.ravel(), shape[-2:], array.shape[-2] - 1)):
        return line
    windows = views.windows(store(diagonals, diagonals.shape), array.ndim - 2, array.shape[-1])
    return _banded(views.flip(windows, (array.ndim - 2,)), array)


def _banded(matrices: Node, array: np.ndarray) -> Node:
    """Where the corners hold nothing but zeros or -inf, a condition on position says so."""
    (height, width), offset = array.shape[-2:], views.diagonals(*matrices.shape[-2:])
    corners = array[..., 0, -LEAST_SIDE:], array[..., -LEAST_SIDE:, 0]
    for number in (0, -np.inf) if is_float(array.dtype) else (0,):
        blank, bits = np.array(number, array.dtype), unsigned(array.dtype)
        if not any((corner.view(bits) == blank.view(bits)).all() for corner in corners):
            continue
        used = (array.view(bits) != blank.view(bits)).reshape(-1, height, width).any(0)
        rows, fill = np.flatnonzero(used.any(1)), ir.constant(blank.item(), array.dtype)
        low = int((used.argmax(1)[rows] - rows).min())
        high = int((width - 1 - used[:, ::-1].argmax(1)[rows] - rows).max())
        if low > LEAST_SIDE - height:
            matrices = build.where(build.less(offset, low), fill, matrices)
        if high < width - LEAST_SIDE:
            matrices = build.where(build.less(high, offset), fill, matrices)
    return matrices


def _as_line(diagonals: np.ndarray, shape: Shape, main: int) -> Node | None:
    """Whole numbers `a * (j - i) + b` or `a * abs(j - i) + b`, of any dtype."""
    first, second = (float(x) for x in diagonals[main : main + 2])
    if diagonals.dtype == BOOL or not (first.is_integer() and second.is_integer()):
        return None
    start, step = int(first), int(second - first)
    if abs(start) + abs(step) * len(diagonals) >= 2**31:
        return None
    for op in ("positive", "absolute"):
        line = start + step * getattr(np, op)(np.arange(len(diagonals)) - main)
        with np.errstate(over="ignore"):
            is_same = line.astype(diagonals.dtype).tobytes() == diagonals.tobytes()
        if is_same:
            offset = views.diagonals(*shape)
            if op == "absolute":
                offset = ir.pointwise(op, offset)
            if step != 1:
                offset = offset * step
            return build.cast(offset + start if start else offset, diagonals.dtype)
    return None


def _as_mask(bits: np.ndarray, dtype: np.dtype, shape: Shape) -> Node | None:
    values = np.unique(bits[[0, len(bits) // 2, -1]])
    if len(values) != 2:
        return None
    inside, outside = values[::-1]
    holds = bits.view(BOOL) if dtype == BOOL else bits == inside
    if dtype != BOOL and not (holds | (bits == outside)).all():
        return None
    found = _as_runs(holds, shape)
    if found is None:
        inside, outside = outside, inside
        found = _as_runs(~holds, shape)
    if found is None:
        return None
    if dtype == BOOL:
        return found if inside else ir.pointwise("invert", found)
    numbers = np.array([inside, outside]).view(dtype)
    if is_float(dtype) and np.isnan(numbers).any():
        return None
    return build.where(found, *(ir.constant(x.item(), dtype) for x in numbers))


class _Stairs(NamedTuple):
    """`start + (i + shift) // run * rise`, but from `low` to `high`."""

    start: int
    shift: int
    run: int
    rise: int
    low: int
    high: int

    def at(self, i: np.ndarray) -> np.ndarray:
        return np.clip(self.start + (i + self.shift) // self.run * self.rise, self.low, self.high)

    def exceeds(self, j: Node, i: Node, width: int) -> Node:
        """Where it is above `j`, which lies in `range(width)`."""
        step = i + self.shift if self.shift else i
        if self.run != 1:
            step = ir.pointwise("floor_divide", step, self.run)
        found = build.less(j, step * self.rise + self.start)
        if self.high < width:
            found &= build.less(j, self.high)
        if self.low > 0:
            found |= build.less(j, self.low)
        return found


def _as_runs(holds: np.ndarray, shape: Shape) -> Node | None:
    """`first(i) <= j < end(i)`, where both ends are stairs."""
    height, width = holds.shape
    firsts, counts = holds.argmax(1), np.count_nonzero(holds, axis=1)
    rows, used = np.arange(height), np.flatnonzero(counts)
    first, end = (_stairs(used, ends[used], width) for ends in (firsts, firsts + counts))
    start, stop = first.at(rows), end.at(rows)
    if (np.maximum(stop - start, 0) != counts).any() or (start != firsts)[used].any():
        return None
    if not all(holds[k, start[k] : stop[k]].all() for k in used):
        return None
    i, j = build.iota(shape, 0), build.iota(shape, 1)
    conditions = [end.exceeds(j, i, width)] if stop.min() < width else []
    if start.any():
        conditions.append(ir.pointwise("invert", first.exceeds(j, i, width)))
    return functools.reduce(operator.and_, conditions)


def _stairs(rows: np.ndarray, ends: np.ndarray, width: int) -> _Stairs:
    """A guess, from the highest step. Its limits are the matrix's wherever those will do."""
    steps = np.flatnonzero(np.diff(ends)) + 1
    if not len(steps):
        return _Stairs(int(ends[0]), 0, 1, 0, 0, width)
    k = np.abs(np.diff(ends)).argmax() + 1
    run = int(np.diff(rows[steps]).min()) if len(steps) > 1 else int(rows[-1]) + 1
    rise, shift = int(ends[k] - ends[k - 1]), -int(rows[k]) % run
    free = _Stairs(int(ends[k]) - (int(rows[k]) + shift) // run * rise, shift, run, rise, 0, width)
    low, high = int(ends.min()), int(ends.max())
    return free._replace(
        low=low if free.at(rows).min() < low else 0,
        high=high if free.at(rows).max() > high else width,
    )
