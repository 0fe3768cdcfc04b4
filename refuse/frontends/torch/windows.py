"""Sliding windows: cutting an array into them, and adding them up again where they overlap."""

import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from refuse import sizes as sz
from refuse.dtypes import DType
from refuse.frontends.torch.table import Sizes, axis_of, translates
from refuse.graph import build, views
from refuse.graph.build import replaced
from refuse.ir import Node


class Window(NamedTuple):
    """Along one axis, tap t of window w is element `w * stride + t * dilation - padding`."""

    taps: int
    stride: int
    padding: int = 0
    dilation: int = 1
    ceil: int = 0  # whether a last window may reach past the padding

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, length: int) -> int:
        room = length + 2 * self.padding - self.span
        last = (room + self.stride - 1 if self.ceil else room) // self.stride
        return last if self.ceil and last * self.stride >= length + self.padding else last + 1

    def blocks(self) -> list[int]:
        """Cut into blocks of one stride, which of them hold a tap. So many windows can overlap."""
        if self.span <= self.stride:
            return [0]
        return sorted({tap * self.dilation // self.stride for tap in range(self.taps)})


def _unfold_axis(x: Node, axis: int, w: Window, count: int) -> Node:
    x = views.slice_axis(x, axis, slice((count - 1) * w.stride + w.span))
    if w.span == w.stride:
        x = build.reshape(x, replaced(x.shape, axis, count, w.span))
        x = views.move_to_end(x, (axis + 1,))
    else:
        x = views.slice_axis(views.windows(x, axis, w.span), axis, slice(None, None, w.stride))
    return views.slice_axis(x, x.ndim - 1, slice(None, None, w.dilation))


def unfold(x: Node, windows: Sequence[Window], fill: float = 0) -> Node:
    """From (..., *lengths) to (..., *counts, *taps)."""
    widths = [(w.padding, w.padding + (w.stride if w.ceil else 0)) for w in reversed(windows)]
    padded = views.pad_or_crop(x, list(itertools.chain(*widths)), fill)
    for axis, w in enumerate(windows, x.ndim - len(windows)):
        padded = _unfold_axis(padded, axis, w, w.count(x.shape[axis]))
    return padded


def fold(x: Node, windows: Sequence[Window], lengths: Sizes) -> Node:
    """The transpose of `unfold`. Laid end to end, the windows' k-th blocks do not overlap.

    Terms are widened last: a cast that many windows read would be stored.
    """
    rank = len(windows)
    shape = (*x.shape[:-rank], *(w.span for w in windows))
    steps = [1] * (x.ndim - rank) + [w.dilation for w in windows]
    x = views.spread(x, [sz.span(0, n, k) for n, k in zip(x.shape, steps, strict=True)], shape)
    reach = [w.blocks()[-1] + 1 for w in windows]
    batch = [0] * (x.ndim - 2 * rank)
    filling = [n * w.stride - w.span for n, w in zip(reach, windows, strict=True)]
    x = views.pad(x, batch + reach + [0] * rank, batch + reach + filling)  # one test for all axes
    for i, w in reversed(list(enumerate(windows))):
        axis, last, terms = len(batch) + i, x.ndim - 1, []
        for k in w.blocks():
            block = views.slice_axis(x, last, slice(k * w.stride, (k + 1) * w.stride))
            block = views.permute(block, [*range(axis + 1), last, *range(axis + 1, last)])
            row = build.reshape(block, replaced(x.shape[:-1], axis, x.shape[axis] * w.stride))
            start = (reach[i] - k) * w.stride + w.padding
            terms.append(build.widen(views.slice_axis(row, axis, slice(start, start + lengths[i]))))
        x = reduce(operator.add, terms)
    return x


@translates("unfold")
def unfold_view(out: DType, x: Node, dim: int, size: int, step: int) -> Node:
    axis, window = axis_of(x, dim), Window(size, step)
    if x.ndim == 0:
        return build.expand(x, (size,))
    count = window.count(x.shape[axis])
    if size == 0:
        return build.full((*replaced(x.shape, axis, count), 0), 0, out)
    return _unfold_axis(x, axis, window, count)


@translates("im2col")
def im2col(out: DType, x: Node, taps: Sizes, dilation: Sizes, pad: Sizes, stride: Sizes) -> Node:
    patches = unfold(x, list(map(Window, taps, stride, pad, dilation)))
    *batch, channels, rows, columns, height, width = patches.shape
    patches = views.move_to_end(patches, (x.ndim - 2, x.ndim - 1))
    return build.reshape(patches, (*batch, channels * height * width, rows * columns))
