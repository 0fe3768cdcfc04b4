"""Ops on sliding windows: pooling, folding, and the gradients of those and of mirrored pads.

Each is decomposed into an op of our own, for any number of axes, which exists only to be
translated. Those take sizes where ATen's gradients take the whole input, so that it is not saved.
No gradient scatters: each element adds up what the few windows that hold it have for it.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.weak import WeakIdKeyDictionary

from refuse import ir, sizes as sz
from refuse.dtypes import I32, I64, DType, widened
from refuse.frontends.torch.nodes import aten, memory_order
from refuse.frontends.torch.table import TABLE, Sizes
from refuse.frontends.torch.windows import Window, fold, unfold
from refuse.graph import build, formulas, views
from refuse.graph.build import cast, narrow, where, widen
from refuse.ir import Node, pointwise
from refuse.ops import identity
from refuse.runtime.arrays.pytorch import FROM_TORCH

ours = torch.ops.refuse

MOST_TERMS = 32  # that are written out for one element: windows that hold it, or a window's taps


# Our ops


def _op(parameters: str = "", dtype: Any = None, has_offsets: bool = False) -> Callable[[Any], Any]:
    """Defines an op by its translation. The result has `size`, and its axes lie in `order`.

    Its `dtype` is that of `x` unless given. Offsets are a second result, of the last argument's.
    """

    def define(translate: Callable[..., Any]) -> Any:
        def allocate(x: Tensor, size: Sizes, order: Sizes, numbers: Sizes, *rest: Any) -> Any:
            empty = partial(torch.empty_permuted, size, order, device=x.device)
            result = empty(dtype=dtype or x.dtype)
            return (result, empty(dtype=rest[-1])) if has_offsets else result

        def translation(out: DType, x: Node, size: Sizes, _: Sizes, *rest: Any) -> Any:
            numbers, *others = rest
            windows = [Window(*numbers[k : k + 5]) for k in range(0, len(numbers), 5)]
            return translate(x, size[len(size) - len(windows) :], windows, *others)

        name = f"refuse::{translate.__name__}"
        schema = f"(Tensor x, SymInt[] size, int[] order, SymInt[] windows{parameters})"
        results = "(Tensor, Tensor)" if has_offsets else "Tensor"
        torch.library.define(name, f"{schema} -> {results}")
        torch.library.register_fake(name, allocate)
        TABLE[name.replace("::", ".")] = translation
        return translate

    return define


def _along(x: Node, trailing: int) -> Node:
    return build.reshape(x, x.shape + (1,) * trailing)


def _for_each_tap(x: Node, windows: Sequence[Window]) -> Node:
    return build.expand(_along(x, len(windows)), (*x.shape, *(w.taps for w in windows)))


def _starts(counts: Sizes, windows: Sequence[Window]) -> list[Node]:
    """Per axis, where each window starts. They broadcast against each other."""
    starts = (
        build.progression(-w.padding, w.stride, n) for n, w in zip(counts, windows, strict=True)
    )
    return [_along(start, len(counts) - 1 - k) for k, start in enumerate(starts)]


def _offsets(windows: Sequence[Window]) -> Node:
    """The taps of a window, numbered in C order."""
    taps = tuple(window.taps for window in windows)
    return cast(build.reshape(ir.Iota(math.prod(taps)), taps), I32)


@_op(", ScalarType offsets", has_offsets=True)
def max_pool(x: Node, _: Sizes, windows: list[Window], dtype: torch.dtype) -> tuple[Node, Node]:
    """The maxima, and their offsets in their windows: that of the last NaN, or else the first."""
    taps = unfold(x, windows, identity("maximum", x.dtype))
    axes = tuple(range(x.ndim, taps.ndim))
    if sz.most(build.count(taps, axes)) > MOST_TERMS:
        nans = where(formulas.is_nan(taps), _offsets(windows), 0)
        found = ("maximum", taps), ("argmax", taps), ("maximum", nans)
        best, first, nan = (build.squeeze(build.reduce(*each, axes), axes) for each in found)
        offset = formulas.maximum(cast(first, I32), nan)
    else:
        places = np.ndindex(*map(int, taps.shape[x.ndim :]))
        terms = [reduce(lambda y, i: views.select(y, x.ndim, i), at, taps) for at in places]
        best = reduce(formulas.maximum, terms)
        offset = build.full(best.shape, 0, I32)
        ties = [(k, build.equal(term, best)) for k, term in enumerate(terms)]
        nans_at = [(k, formulas.is_nan(term)) for k, term in enumerate(terms)]
        for k, holds in [*reversed(ties), *nans_at]:  # the last one that holds wins
            offset = where(holds, k, offset)
    least = ir.constant(0, I32)  # the padding ties with -inf, and must not win
    for start, w in zip(_starts(best.shape[-len(windows) :], windows), windows, strict=True):
        gap = formulas.maximum(cast(w.dilation - 1 - start, I32), 0)
        least = least * w.taps + (pointwise("floor_divide", gap, w.dilation) if w.padding else 0)
    return best, cast(formulas.maximum(offset, least), FROM_TORCH[dtype])


@_op(", SymInt[] lengths", torch.int64)
def positions(offsets: Node, _: Sizes, windows: list[Window], lengths: Sizes) -> Node:
    """From offsets in windows to ATen's indices, which count through all the pooled axes."""
    rest, index = cast(offsets, I32), ir.constant(0, I64)
    for k, start in reversed(list(enumerate(_starts(offsets.shape[-len(windows) :], windows)))):
        tap, rest = (pointwise(op, rest, windows[k].taps) for op in ("remainder", "floor_divide"))
        index += (start + cast(tap, I64) * windows[k].dilation) * math.prod(lengths[k + 1 :])
    return index


@_op(", Tensor offsets")
def max_pool_backward(grad: Node, lengths: Sizes, windows: list[Window], offsets: Node) -> Node:
    has_won = build.equal(cast(_for_each_tap(offsets, windows), I32), _offsets(windows))
    shares = where(has_won, _along(grad, len(windows)), 0)
    return narrow(fold(shares, windows, lengths), grad.dtype)


def _divisors(x: Node, lengths: Sizes, windows: list[Window], pads: bool, divisor: int) -> Node:
    """For the windows that `x` has a value of, their taps, with those on the padding or without."""
    if divisor:
        return cast(ir.constant(divisor, I64), widened(x.dtype))
    count = ir.constant(1, I64)
    starts = _starts(x.shape[-len(windows) :], windows)
    for start, w, n in zip(starts, windows, lengths, strict=True):
        margin = w.padding if pads else 0
        if w.ceil or margin != w.padding:
            end = pointwise("minimum", start + w.taps, n + margin)
            count *= end - formulas.maximum(start, -margin)
        else:
            count *= w.taps
    return cast(count, widened(x.dtype))


@_op(", bool counts_padding, int divisor")
def avg_pool(x: Node, _: Sizes, windows: list[Window], *options: Any) -> Node:
    axes = tuple(range(x.ndim, x.ndim + len(windows)))
    total = build.squeeze(build.reduce("add", widen(unfold(x, windows)), axes), axes)
    return narrow(total / _divisors(total, x.shape[-len(windows) :], windows, *options), x.dtype)


@_op(", bool counts_padding, int divisor")
def avg_pool_backward(grad: Node, lengths: Sizes, windows: list[Window], *options: Any) -> Node:
    weight = _along(1 / _divisors(grad, lengths, windows, *options), len(windows))
    shares = widen(_for_each_tap(grad, windows)) * weight
    return narrow(fold(shares, windows, lengths), grad.dtype)


@_op()
def overlap_add(x: Node, lengths: Sizes, windows: list[Window]) -> Node:
    return narrow(fold(x, windows, lengths), x.dtype)


@_op(", SymInt[] widths, bool reflects")
def pad_backward(grad: Node, _: Sizes, __: Any, widths: Sizes, reflects: bool) -> Node:
    """Each margin is added to the elements that it was copied from."""
    x = views.pad_or_crop(grad, [max(-n, 0) for n in widths])
    for axis, before, after in zip(range(x.ndim)[::-1], widths[::2], widths[1::2], strict=False):
        start, end = max(before, 0), x.shape[axis] - max(after, 0)
        parts = slice(start), slice(start, end), slice(end, None)
        head, x, tail = (widen(views.slice_axis(x, axis, part)) for part in parts)
        for margin in (each for each in (head, tail) if each.shape[axis]):
            back = views.flip(margin, (axis,)) if reflects else build.reduce("add", margin, (axis,))
            edge = 1 if reflects else 0  # a reflection leaves the edge itself out
            gaps = edge, x.shape[axis] - back.shape[axis] - edge
            x += views.pad_axis(back, axis, *(gaps if margin is head else gaps[::-1]))
    return narrow(x, grad.dtype)


# Decompositions into them


def _windows(rank: int, taps: Sizes, stride: Sizes = (), *others: Any) -> list[Window]:
    """From ATen's arguments, in which one number may stand for all axes."""
    given = ([int(x)] if isinstance(x, int) else list(x) for x in (taps, stride or taps, *others))
    return list(map(Window, *(x * (rank // len(x)) for x in given)))


def _numbers(windows: list[Window]) -> list[int]:
    return list(itertools.chain(*windows))


def _run(op: Any, like: Tensor, x: Tensor, size: Sizes, windows: list[Window], *rest: Any) -> Any:
    """Our op, unless it would be slow, or PyTorch might be asked to run it."""
    is_known = x.dtype in FROM_TORCH and x.device.type in ("cpu", "cuda")
    takes_integers = x.dtype != torch.bool and x.is_cpu and op is ours.max_pool
    is_number = x.is_floating_point() or takes_integers
    is_slow = math.prod(len(window.blocks()) for window in windows) > MOST_TERMS
    may_be_folded = statically_known_true(x.numel() <= 1)  # tracing runs ops on single constants
    if not (is_known and is_number) or is_slow or may_be_folded:
        return NotImplemented
    return op(x, size, memory_order(like), _numbers(windows), *rest)


def _pooled(x: Tensor, windows: list[Window]) -> list[int]:
    return [*x.shape[: -len(windows)], *map(Window.count, windows, x.shape[-len(windows) :])]


_FOUND = WeakIdKeyDictionary()  # by the storage of indices: their trace, windows and offsets


def _max_pool(rank: int, like: Tensor, x: Tensor, *options: Any) -> Any:
    windows = _windows(rank, *options)
    size, taps = _pooled(x, windows), math.prod(window.taps for window in windows)
    dtype = torch.uint8 if statically_known_true(taps <= 256) else torch.int32
    if (found := _run(ours.max_pool, like, x, size, windows, dtype)) is NotImplemented:
        return found
    values, offsets = found
    indices = ours.positions(offsets, size, memory_order(like), _numbers(windows), x.shape[-rank:])
    _FOUND[indices.untyped_storage()] = weakref.ref(get_proxy_mode()), windows, offsets
    return values, indices


def _max_pool_backward(like: Tensor, grad: Tensor, x: Tensor, *args: Any) -> Any:
    """Goes by the offsets behind the indices, so that those are saved, in an eighth of the room."""
    trace, windows, offsets = _FOUND.get(args[-1].untyped_storage(), [None] * 3)
    if trace is None or trace() is not get_proxy_mode():
        return NotImplemented
    return _run(ours.max_pool_backward, like, grad, x.shape, windows, offsets)


def _averaging(
    rank: int,
    taps: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[list[Window], bool, int]:
    return _windows(rank, taps, stride, padding, 1, ceil), counts_padding, divisor or 0


def _avg_pool(rank: int, like: Tensor, x: Tensor, *options: Any) -> Any:
    windows, *rest = _averaging(rank, *options)
    return _run(ours.avg_pool, like, x, _pooled(x, windows), windows, *rest)


def _avg_pool_backward(rank: int, like: Tensor, grad: Tensor, x: Tensor, *options: Any) -> Any:
    return _run(ours.avg_pool_backward, like, grad, x.shape, *_averaging(rank, *options))


def _adaptive(pool: Callable[..., Any], rank: int, like: Tensor, *args: Any) -> Any:
    """Plain pooling, where the sizes divide. A gradient has the counts as its own sizes."""
    x, counts = (args[1], args[0].shape[-rank:]) if isinstance(args[1], Tensor) else args
    pairs = list(zip(x.shape[-rank:], counts, strict=True))
    if any(count == 0 or n % count != 0 for n, count in pairs):
        return NotImplemented
    tensors = (each for each in args if isinstance(each, Tensor))
    return pool(rank, like, *tensors, [n // count for n, count in pairs])


def _pad_backward(reflects: bool, like: Tensor, grad: Tensor, x: Tensor, widths: Sizes) -> Any:
    return _run(ours.pad_backward, like, grad, x.shape, [], widths, reflects)


def _unfold_backward(like: Tensor, grad: Tensor, size: Sizes, dim: int, *window: int) -> Any:
    if not size:
        return NotImplemented
    dim %= len(size)
    moved = [*size[:dim], *size[dim + 1 :], size[dim]]
    with disable_proxy_modes_tracing():
        like = like.movedim(dim, -1)
    total = _run(ours.overlap_add, like, grad.movedim(dim, -2), moved, [Window(*window)])
    return total if total is NotImplemented else total.movedim(-1, dim)


def _col2im(like: Tensor, x: Tensor, size: Sizes, *options: Sizes) -> Any:
    taps, dilation, padding, stride = options
    windows = _windows(2, taps, stride, padding, dilation)
    parts = x.unflatten(-2, (-1, *taps)).unflatten(-1, list(map(Window.count, windows, size)))
    parts = parts.movedim((-4, -3), (-2, -1))
    return _run(ours.overlap_add, like, parts, [*parts.shape[:-4], *size], windows)


def _as_predicted(op: Any, decompose: Callable[..., Any], *args: Any) -> Any:
    """PyTorch checks the arguments, and shows the layout that the program has been told of."""
    with disable_proxy_modes_tracing():
        like = op(*args)
    return decompose(like if isinstance(like, Tensor) else like[0], *args)


def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[str, Any] = {"unfold_backward": _unfold_backward, "col2im": _col2im}
    for rank in (1, 2, 3):
        table[f"reflection_pad{rank}d_backward"] = partial(_pad_backward, True)
        table[f"replication_pad{rank}d_backward"] = partial(_pad_backward, False)
    for rank in (2, 3):
        table |= {
            f"max_pool{rank}d_with_indices": partial(_max_pool, rank),
            f"max_pool{rank}d_with_indices_backward": _max_pool_backward,
            f"adaptive_max_pool{rank}d": partial(_adaptive, _max_pool, rank),
            f"adaptive_max_pool{rank}d_backward": _max_pool_backward,
            f"avg_pool{rank}d": partial(_avg_pool, rank),
            f"avg_pool{rank}d_backward": partial(_avg_pool_backward, rank),
            f"_adaptive_avg_pool{rank}d": partial(_adaptive, _avg_pool, rank),
            f"_adaptive_avg_pool{rank}d_backward": partial(_adaptive, _avg_pool_backward, rank),
        }
    ops = {getattr(aten, name).default: decompose for name, decompose in table.items()}
    return {op: partial(_as_predicted, op, decompose) for op, decompose in ops.items()}
