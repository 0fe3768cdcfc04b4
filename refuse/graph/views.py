"""Builders that move elements and change none: views, joins, pads and gathers."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, I64, U64
from refuse.errors import ArgumentError, BoundsError, ShapeError
from refuse.graph import build
from refuse.graph.build import Axes, expand, iota, replaced, reshape, where
from refuse.graph.markers import is_marker
from refuse.ir import Node, Operand, Shape, broadcast_shape, pointwise

# Views


def source_axis(view: Node, axis: int) -> int | None:
    """The axis of a view's source that it shows whole as `axis`, if there is one."""
    if isinstance(view, ir.Permute):
        return view.axes[axis]
    if not isinstance(view, ir.Reshape | ir.Expand):
        return None
    shape = view.source.shape
    if isinstance(view, ir.Expand):
        own = axis - view.ndim + len(shape)
        return own if own >= 0 and sz.same(shape[own], view.shape[axis]) else None
    wanted = view.shape[axis], math.prod(view.shape[axis:])
    same = (k for k, n in enumerate(shape) if sz.same((n, math.prod(shape[k:])), wanted))
    return next(same, None)


def number_of(node: Node) -> float | None:
    """The literal that fills the node, if one does. What is differentiated by is none."""
    while (isinstance(node, ir.View) and not is_marker(node)) or ir.is_widening(node):
        node = node.operands[0]
    return node.value if isinstance(node, ir.Constant) and not sz.varies(node.value) else None


def broadcast_in_dim(x: Node, shape: Sequence[int], axes: Sequence[int]) -> Node:
    """`x` grown to `shape`, in which it supplies the rising `axes`. A size of -1 does not grow."""
    if len(axes) != x.ndim:
        raise ShapeError(f"each axis of shape {x.shape} needs one place in the result")
    sizes = dict(zip(axes, x.shape, strict=True))
    spaced = reshape(x, tuple(sizes.get(axis, 1) for axis in range(len(shape))))
    pairs = zip(spaced.shape, shape, strict=True)
    return expand(spaced, tuple(have if want == -1 else want for have, want in pairs))


def permute(x: Node, axes: Sequence[int]) -> Node:
    order = build.checked_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"axes {order} do not match shape {x.shape}")
    return x if order == tuple(range(x.ndim)) else ir.Permute(x, order)


def unpermute(x: Node, axes: Sequence[int]) -> Node:
    """The inverse of `permute`."""
    return permute(x, [axes.index(axis) for axis in range(x.ndim)])


def move_to_end(x: Node, axes: Axes) -> Node:
    return permute(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])


def ranges_of(shape: Shape, axes: Axes, part: slice) -> tuple[range, ...]:
    """What `part` picks on each of `axes`, and the whole of every other axis."""
    whole = [sz.span(0, n) for n in shape]
    return tuple(sz.part_of(r, part) if axis in axes else r for axis, r in enumerate(whole))


def sliced(x: Node, ranges: Sequence[range]) -> Node:
    """The positions of one range per axis."""
    starts, sizes = tuple(r.start if r else 0 for r in ranges), tuple(map(sz.length, ranges))
    steps = tuple(r.step if sz.most(n) > 1 else 1 for r, n in zip(ranges, sizes, strict=True))
    is_whole = sz.same((sizes, steps), (x.shape, (1,) * x.ndim))
    return x if is_whole else ir.Slice(x, starts, steps, sizes)


def slice_axis(x: Node, axis: int, part: slice) -> Node:
    return sliced(x, ranges_of(x.shape, (axis,), part))


def checked_position(index: int, length: int) -> int:
    """`index`, counted from the front."""
    if not -length <= index < length:
        raise BoundsError(f"index {index} is out of bounds for an axis of size {length}")
    return index + length if index < 0 else index


def select(x: Node, axis: int, index: int) -> Node:
    """One position of an axis, which is dropped."""
    start = checked_position(index, x.shape[axis])
    return build.squeeze(slice_axis(x, axis, slice(start, start + 1)), (axis,))


def flip(x: Node, axes: Axes) -> Node:
    return sliced(x, ranges_of(x.shape, axes, slice(None, None, -1)))


def diagonal(x: Node, offset: int, first: int, second: int) -> Node:
    """out[..., i] = x[i, i + offset] over two axes, which are replaced by a last one."""
    x = move_to_end(x, build.checked_axes((first, second), x.ndim))
    *batch, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(rows - row, columns - column), 0)
    start, step = row * columns + column, columns + 1
    flat = reshape(x, (*batch, rows * columns))
    return slice_axis(flat, len(batch), slice(start, start + length * step, step))


def repeat(x: Node, count: int, axis: int) -> Node:
    """Each element `count` times in a row."""
    return _duplicate(x, count, axis, axis + 1)


def tile(x: Node, counts: Sequence[int]) -> Node:
    """Each of the last axes as a whole, its count of times in a row. Missing axes are added."""
    x = build.with_rank(x, len(counts))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _duplicate(x, count, axis, axis)
    return x


def _duplicate(x: Node, count: int, axis: int, position: int) -> Node:
    if count < 0:
        raise ArgumentError(f"cannot repeat {count} times")
    if sz.same(count, 1):
        return x
    spaced = build.unsqueeze(x, position)
    copies = expand(spaced, replaced(spaced.shape, position, count))
    return reshape(copies, replaced(x.shape, axis, x.shape[axis] * count))


def cycle(x: Node, axis: int, start: int, length: int) -> Node:
    """out[i] = x[(start + i) % n] along `axis`, for `length` elements."""
    period = x.shape[axis]
    if period == 0:
        return x
    if start < 0:
        start += period
    if not 0 <= start < period:  # a size that varies is divided only if it must be
        start %= period
    copies = (start + length + period - 1) // period
    return slice_axis(_duplicate(x, copies, axis, axis), axis, slice(start, start + length))


def roll(x: Node, shift: int, axis: int) -> Node:
    return cycle(x, axis, -shift, x.shape[axis])


def windows(x: Node, axis: int, width: int) -> Node:
    """out[..., i, ..., j] = x[..., i + j, ...], for each `i` at which a whole window fits."""
    n = x.shape[axis]
    # Rows one longer than the period each start one element later.
    rows = reshape(cycle(x, axis, 0, width * (n + 1)), replaced(x.shape, axis, width, n + 1))
    rows = slice_axis(rows, axis + 1, slice(n - width + 1))
    return move_to_end(rows, (axis,))


# Joining and padding


def concat(parts: Sequence[Node], axis: int) -> Node:
    if not parts or any(part.ndim == 0 for part in parts):
        raise ShapeError("concatenation needs at least one array, and none of rank 0")
    first = parts[0]
    axis = build.checked_axis(axis, first.ndim)
    for k, part in enumerate(parts):
        if part.ndim != first.ndim or replaced(part.shape, axis) != replaced(first.shape, axis):
            raise ShapeError(
                f"cannot concatenate along axis {axis}: "
                f"array 0 has shape {first.shape} and array {k} has shape {part.shape}"
            )
    filled = [part for part in parts if part.shape[axis]] or [first]
    return filled[0] if len(filled) == 1 else ir.Concat(tuple(filled), axis)


def stack(parts: Sequence[Node], axis: int) -> Node:
    shapes = list(dict.fromkeys(part.shape for part in parts))
    if not shapes or any(shape != shapes[0] for shape in shapes):
        raise ShapeError(f"stacking needs arrays of one shape, not {shapes}")
    axis = build.checked_axis(axis, parts[0].ndim + 1)
    return concat([build.unsqueeze(part, axis) for part in parts], axis)


def pad(x: Node, before: Sequence[int], after: Sequence[int], fill: Operand = 0) -> Node:
    if any(n < 0 for n in (*before, *after)):
        raise ArgumentError("pad widths cannot be negative")
    if all(sz.same(n, 0) for n in (*before, *after)):
        return x
    return ir.Pad(x, tuple(before), tuple(after), ir.as_nodes([x, fill])[1])


def pad_axis(x: Node, axis: int, before: int, after: int, fill: Operand = 0) -> Node:
    none = (0,) * x.ndim
    return pad(x, replaced(none, axis, before), replaced(none, axis, after), fill)


def pad_or_crop(x: Node, widths: Sequence[int], fill: Operand = 0) -> Node:
    """The widths are pairs, from the last axis backwards. Negative ones crop."""
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ShapeError(f"widths {widths} are not pairs for axes of shape {x.shape}")
    complete = [*widths, *[0] * (2 * x.ndim - len(widths))]
    before, after = complete[-2::-2], complete[::-2]
    if any(a + n + b < 0 for a, n, b in zip(before, x.shape, after, strict=True)):
        raise ShapeError(f"widths {widths} crop more than shape {x.shape} has")
    padded = pad(x, [max(a, 0) for a in before], [max(b, 0) for b in after], fill)
    axes = zip(before, padded.shape, after, strict=True)
    return sliced(padded, [sz.span(max(-a, 0), n + min(a, 0) + min(b, 0)) for a, n, b in axes])


def extend(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    """Pads one axis from its own elements, in mode edge, wrap, reflect or symmetric."""
    n = x.shape[axis]
    if min(before, after) < 0:
        raise ArgumentError("pad widths cannot be negative")
    if before == after == 0:
        return x
    if n == 0:
        raise ShapeError(f"cannot extend empty axis {axis} in mode {mode!r}")
    if mode == "wrap" or n == 1:
        return cycle(x, axis, -before, before + n + after)
    if mode == "edge":
        head = repeat(slice_axis(x, axis, slice(1)), before, axis)
        tail = repeat(slice_axis(x, axis, slice(n - 1, n)), after, axis)
        return concat([head, x, tail], axis)
    mirror = flip(x, (axis,))
    if mode == "reflect":
        mirror = slice_axis(mirror, axis, slice(1, -1))
    room = mirror.shape[axis]
    if max(before, after) > room:
        return cycle(concat([x, mirror], axis), axis, -before, before + n + after)
    head = slice_axis(mirror, axis, slice(room - before, room))
    return concat([head, x, slice_axis(mirror, axis, slice(after))], axis)


def diagonals(rows: int, columns: int) -> Node:
    """out[i, j] = j - i: which diagonal each element lies on."""
    return iota((rows, columns), 1) - iota((rows, columns), 0)


def triangle(x: Node, k: int, lower: bool) -> Node:
    """Zeroes what lies above diagonal `k` if `lower`, and otherwise what lies below it."""
    if x.ndim == 0:
        raise ShapeError("a triangle needs at least one axis")
    rows = x.shape[-2] if x.ndim > 1 else x.shape[-1]
    kept = pointwise("less_equal" if lower else "greater_equal", diagonals(rows, x.shape[-1]), k)
    return where(kept, x, 0)


def update_slice(old: Node, ranges: Sequence[range], new: Node) -> Node:
    """`old`, with `new` in place of `sliced(old, ranges)`."""
    if new.size == 0:
        return old
    new, ranges = _rising(new, ranges)
    partial = [axis for axis, n in enumerate(old.shape) if not sz.same(new.shape[axis], n)]
    if not partial:
        return new
    axis, length = partial[0], new.shape[partial[0]]
    if len(partial) == 1 and (ranges[axis].step == 1 or sz.same(length, 1)):
        rest = old.shape[axis] - length
        if sz.same(ranges[axis].start, 0):
            return concat([new, slice_axis(old, axis, slice(length, None))], axis)
        if sz.same(ranges[axis].start, rest):
            return concat([slice_axis(old, axis, slice(rest)), new], axis)
    # Reading `old` at one index only keeps a long run of updates from growing exponentially.
    inside = spread(build.full(new.shape, True, BOOL), ranges, old.shape)
    return where(inside, spread(new, ranges, old.shape), old)


def _rising(x: Node, ranges: Sequence[range]) -> tuple[Node, Sequence[range]]:
    x = flip(x, tuple(axis for axis, r in enumerate(ranges) if r.step < 0))
    return x, [sz.part_of(r, slice(None, None, -1)) if r.step < 0 else r for r in ranges]


def spread(x: Node, ranges: Sequence[range], shape: Shape) -> Node:
    """Zeros of `shape`, with `x` at the positions of the `ranges`."""
    x, ranges = _rising(x, ranges)
    for axis, r in enumerate(ranges):
        count = sz.length(r)
        if sz.most(count) > 1 and r.step > 1:
            spaced = pad_axis(build.unsqueeze(x, axis + 1), axis + 1, 0, r.step - 1)
            x = reshape(spaced, replaced(x.shape, axis, count * r.step))
            x = slice_axis(x, axis, slice((count - 1) * r.step + 1))
    after = [n - r.start - own for r, n, own in zip(ranges, shape, x.shape, strict=True)]
    return pad(x, [r.start for r in ranges], after)


# Gathers


def gather(x: Node, indices: Sequence[Node]) -> Node:
    """out[i] = x[indices[0][i], indices[1][i], ...], the indices being broadcast together."""
    shape = index_shape(indices)
    if x.size == 0 and 0 not in shape:
        raise BoundsError(f"cannot take from an empty array of shape {x.shape}")
    return ir.Gather(x, tuple(expand(index, shape) for index in indices))


def index_shape(indices: Iterable[Node | np.ndarray]) -> Shape:
    shapes = [index.shape for index in indices]
    try:
        return broadcast_shape(*shapes)
    except ShapeError:
        message = f"index arrays could not be broadcast together with shapes {shapes}"
        raise BoundsError(message) from None


def index_axes(x: Node, indices: Mapping[int, Node], position: int) -> Node:
    """Indexes some axes by arrays. Their common shape goes at `position` among the other axes."""
    common = index_shape(indices.values())
    carried = [axis for axis in range(x.ndim) if axis not in indices]
    sizes = [x.shape[axis] for axis in carried]
    shape = (*sizes[:position], *common, *sizes[position:])
    trailing = (1,) * (len(carried) - position)
    found = {axis: reshape(index, index.shape + trailing) for axis, index in indices.items()}
    for k, axis in enumerate(carried):
        found[axis] = iota(shape, k if k < position else k + len(common))
    return gather(x, [found[axis] for axis in range(x.ndim)])


def take(x: Node, index: Node, axis: int) -> Node:
    return index_axes(x, {axis: index}, axis)


def slice_at(x: Node, axis: int, start: Node, length: int) -> Node:
    """`start : start + length` of an axis. If NumPy would cut that short, all of it is reported."""
    n, first = x.shape[axis], build.cast(start, I64)
    if length > n:
        raise BoundsError(f"a slice of {length} elements does not fit in an axis of size {n}")
    fits = pointwise("less_equal", build.cast(first, U64), n - length)
    if start.dtype.kind == "i":
        fits |= pointwise("greater_equal", first, -n) & build.less(first, -length)
    return take(x, where(fits, first, n) + ir.Iota(length), axis)


def take_along_axis(x: Node, index: Node, axis: int) -> Node:
    if index.ndim != x.ndim:
        message = f"indices of shape {index.shape} need as many axes as the array of {x.shape}"
        raise ShapeError(message)
    others = replaced(x.shape, axis, 1)
    return gather(x, [index if k == axis else iota(others, k) for k in range(x.ndim)])


def gather_along_axis(x: Node, index: Node, axis: int) -> Node:
    """Unlike `take_along_axis`, the result has the shape of `index`, which may be the smaller."""
    sizes = replaced(index.shape, axis, x.shape[axis])
    if index.ndim != x.ndim or any(n > most for n, most in zip(sizes, x.shape, strict=True)):
        raise ShapeError(f"an index of shape {index.shape} does not fit in shape {x.shape}")
    return gather(x, [index if k == axis else iota(index.shape, k) for k in range(x.ndim)])


def checked_index(index: Node, length: int) -> Node:
    """`index` counted from the front, as int64. Entries out of range are reported."""
    return gather(ir.Iota(length), [index])
