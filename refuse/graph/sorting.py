"""A stable radix sort, made of sums, a scan and scatters that cannot collide.

Keys are taken in chunks. A key's place is the count of those with a smaller digit, plus those with
its own digit in earlier chunks, plus those before it in its chunk. The counts are sums over all
pairs, which stay in registers.
"""

from refuse import ir, sizes as sz
from refuse.dtypes import I32, I64, DType
from refuse.graph import build, scatters, views
from refuse.graph.build import cast, equal, iota, less, reshape, unsqueeze
from refuse.index import ceil_div
from refuse.ir import Node

MOST_BITS = 8  # of a digit
CHUNK = 256
FEW = 8192  # keys, all pairs of which are compared sooner than a second pass is launched


def counting_type(most: int) -> DType:
    return I32 if sz.most(most) < 2**31 - CHUNK else I64


def in_chunks(x: Node, length: int, fill: int) -> Node:
    count = ceil_div(x.size, length)
    return reshape(views.pad_axis(x, 0, 0, count * length - x.size, fill), (count, length))


def argsort(keys: Node, limit: int) -> Node:
    """The order that sorts a vector of keys in `range(limit)`."""
    dtype = counting_type(keys.size)
    order = cast(ir.Iota(keys.size), dtype)
    if keys.size <= FEW:
        own, other = unsqueeze(keys, 1), unsqueeze(keys, 0)
        precedes = less(other, own) | (equal(other, own) & _is_earlier(keys.size))
        return _moved(order, _count(precedes, dtype))
    bits = next(n for n in range(1, 64) if limit <= 1 << n)
    width = ceil_div(bits, ceil_div(bits, MOST_BITS))
    for shift in range(0, bits, width):
        current = views.take(keys, order, 0) if shift else keys
        digits = ir.Copy(cast((current >> shift) & ((1 << width) - 1), I32))
        order = _moved(order, _places(digits, 1 << width, dtype))
    return order


def _places(digits: Node, radix: int, dtype: DType) -> Node:
    chunks = in_chunks(digits, CHUNK, radix - 1)
    counts = _count(equal(chunks, cast(iota((radix, 1, 1), 0), I32)), dtype)
    flat = build.flatten(counts)
    starts = reshape(build.scan("add", flat, 0) - flat, counts.shape)
    alike = equal(unsqueeze(chunks, 2), unsqueeze(chunks, 1)) & _is_earlier(CHUNK)
    places = views.gather(starts, [chunks, iota(chunks.shape, 0)]) + _count(alike, dtype)
    return views.slice_axis(build.flatten(places), 0, slice(digits.size))


def _is_earlier(length: int) -> Node:
    return less(iota((length, length), 1), iota((length, length), 0))


def _count(holds: Node, dtype: DType) -> Node:
    last = (holds.ndim - 1,)
    return build.squeeze(build.reduce("add", cast(holds, dtype), last), last)


def _moved(values: Node, places: Node) -> Node:
    positions = views.take(scatters.flat_positions(values.shape), places, 0)
    blank = build.full(values.shape, 0, values.dtype)
    return scatters.scatter("assign", blank, positions, values, distinct=True)
