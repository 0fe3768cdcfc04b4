"""Lanes that lie close together, though not in a row: they are picked out of aligned vectors.

That serves `x[2 * i + 1]`, `x[i // 2]`, a field of a record, and a stencil's neighbour. Loads that
want different lanes of one vector share it, since the builder numbers values.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from refuse import index as ix, sizes as sz
from refuse.dtypes import I32
from refuse.index import ZERO, Index, Mask, Var
from refuse.kernel import Buffer, Target
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value

INTRICATE = 32  # atoms in an address that would take too long to simplify for each lane


class Piece(NamedTuple):
    """An aligned vector, of which each of some `lanes` takes the element at its offset."""

    start: Index
    width: int
    lanes: dict[int, int]


def pieces_of(buffer: Buffer, address: Index, lane: Var, target: Target) -> list[Piece] | None:
    """None unless every lane's place within its vector is a known number."""
    is_scattered = any(var.per_lane for var in address.variables - {lane}) or address.has_lookup
    if buffer.shared or is_scattered or address.size > INTRICATE or target.has.unaligned_vectors:
        return None
    return _pieces(address, lane, target.vector_bytes // buffer.dtype.itemsize, buffer.misalignment)


@lru_cache(1024)
def _pieces(address: Index, lane: Var, widest: int, misalignment: int) -> list[Piece] | None:
    found: dict[tuple[Index, int], dict[int, int]] = {}
    for k in range(lane.extent):
        own, width = address.substitute({lane: ZERO + k}), widest
        while not Index(own.terms).is_multiple_of(width):
            width //= 2
        if width == 1 or sz.varies(own.const):
            return None
        offset = (own.const + misalignment) % width
        found.setdefault((own - offset, width), {})[k] = offset
    return [Piece(start, width, lanes) for (start, width), lanes in found.items()]


def conditions(piece: Piece, mask: Mask, lane: Var) -> tuple[Mask, bool] | None:
    """What holds wherever one of its lanes is wanted, and whether that is all. None for never."""
    masks = (ix.require((), *(_at(c, lane, k) for c in mask)) for k in piece.lanes)
    wanted = [each for each in masks if each != ix.NEVER]
    if not wanted:
        return None
    common = tuple(c for c in wanted[0] if all(c in each for each in wanted) and not c.per_lane)
    return common, common in wanted


def _at(condition: Index, lane: Var, k: int) -> Index:
    """In lowest terms, so that lanes on one side of a bound have one condition."""
    own = condition.substitute({lane: ZERO + k})
    factors = [times for _, times in own.terms]
    return own if any(map(sz.varies, factors)) else own // (math.gcd(*factors) or 1)


def joined(b: Builder, parts: Sequence[tuple[Value, Mapping[int, int]]], lanes: int) -> Value:
    """One vector out of several. Each says which of the result's lanes get which of its own."""
    picks = [b.pick(x, tuple(taken.get(k, 0) for k in range(lanes))) for x, taken in parts]
    result = picks[0]
    for picked, (_, taken) in zip(picks[1:], parts[1:], strict=True):
        bits = b.const(sum(1 << k for k in taken), I32)  # so the test is of constants, and folds
        own = b.let("left_shift", b.const(1, I32), b.let("lane", dtype=I32, lanes=lanes))
        is_taken = b.let("equal", b.let("bitwise_and", bits, own), own)
        result = b.select(is_taken, picked, result)
    return result
