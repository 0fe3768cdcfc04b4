"""Loads and stores: each takes the widest form that its own address proves safe."""

from enum import Enum
from typing import NamedTuple

from refuse import index as ix, sizes as sz
from refuse.index import Index, Mask, Var
from refuse.kernel import Buffer, Target, statements as st
from refuse.kernel.builder import SCALAR, Builder
from refuse.kernel.statements import Value
from refuse.sched.common.pieces import Piece, conditions, joined, pieces_of


class Form(Enum):
    """How the addresses of a thread's lanes lie."""

    UNIFORM = "as one element for all lanes"
    VECTOR = "in aligned vectors"
    SHIFTED = "in misaligned vectors"
    PER_LANE = "lane by lane"


class Access(NamedTuple):
    """`buffer[address]` where `mask` holds."""

    buffer: Buffer
    address: Index
    mask: Mask = ()

    @property
    def has_lookup(self) -> bool:
        return any(index.has_lookup for index in (self.address, *self.mask))


def classify(buffer: Buffer, address: Index, lane: Var, target: Target) -> Form:
    if not address.per_lane:
        return Form.UNIFORM
    stride = -1 if address.has_stride(lane, -1) else 1
    if not address.has_stride(lane, stride) or (address - lane.index * stride).per_lane:
        return Form.PER_LANE
    first = address.substitute({lane: ix.ZERO + (lane.high if stride < 0 else 0)})
    per_vector = target.vector_bytes // buffer.dtype.itemsize
    aligned = (first + buffer.misalignment).is_multiple_of(min(lane.extent, per_vector))
    if aligned or target.has.unaligned_vectors:
        return Form.VECTOR
    return Form.SHIFTED if lane.extent <= per_vector else Form.PER_LANE


def load(b: Builder, access: Access, lane: Var = SCALAR) -> Value:
    buffer, address, mask = access
    lanes = lane.extent
    form = classify(buffer, address, lane, b.target)
    is_free = buffer not in b.overwritten and form is not Form.VECTOR
    found = pieces_of(buffer, address, lane, b.target) if is_free else None
    if found and (buffer in b.reread or (address.per_lane and len(found) < lanes)):
        return _picked(b, access, lane, found)
    if form in (Form.VECTOR, Form.SHIFTED) and address.has_stride(lane, -1):
        return b.pick(load(b, _reversed(access, lane), lane), range(lanes)[::-1])
    mask = merge_lanes(mask, lane)
    exact = not any(condition.per_lane for condition in mask)
    if form is Form.UNIFORM:
        mask = mask if exact else _touches(_any_lane(mask, lane), buffer, address, 1)
        return _load(b, buffer, address, 1, mask)
    first = address - lane.index
    if form is Form.VECTOR and (exact or b.target.has.unaligned_vectors):
        return _load(b, buffer, first, lanes, mask)
    # What follows reads unwanted lanes too, which is harmless only if no thread writes them.
    narrow = lanes * buffer.dtype.itemsize <= b.target.vector_bytes
    if form is Form.PER_LANE or not narrow or buffer.shared or buffer in b.overwritten:
        return _load(b, buffer, address, lanes, mask)
    shift = (first + buffer.misalignment) % lanes
    start, mask = first - shift, _any_lane(mask, lane)
    low = _load(b, buffer, start, lanes, mask if exact else _touches(mask, buffer, start, lanes))
    if form is Form.VECTOR:
        return low
    high = _load(b, buffer, start + lanes, lanes, _touches(mask, buffer, start + lanes, lanes))
    return b.let("window", low, high, b.index(shift, size=False))


def _picked(b: Builder, access: Access, lane: Var, pieces: list[Piece]) -> Value:
    buffer, parts = access.buffer, []
    for piece in pieces:
        if found := conditions(piece, access.mask, lane):
            mask, is_exact = found
            mask = mask if is_exact else _touches(mask, buffer, piece.start, piece.width)
            parts.append((_load(b, buffer, piece.start, piece.width, mask), piece.lanes))
    if not parts:
        return b.const(0, buffer.dtype)
    return joined(b, parts, lane.extent if access.address.per_lane else 1)


def store(
    b: Builder, access: Access, value: Value, lane: Var = SCALAR, peer: Index | None = None
) -> None:
    buffer, address, mask = access
    form = classify(buffer, address, lane, b.target)
    if form is Form.VECTOR and address.has_stride(lane, -1):
        backwards = b.pick(value, range(lane.extent)[::-1])
        return store(b, _reversed(access, lane), backwards, lane, peer)
    mask = merge_lanes(mask, lane)
    exact = not any(condition.per_lane for condition in mask)

    def emit(index: Value, condition: Value | None) -> None:
        to = None if peer is None else b.index(peer)
        b.use(buffer, write=True)
        b.emit(st.Store(buffer, index, b.spread(value, lane.extent), condition, to))

    if lane.extent == 1 or (form is Form.VECTOR and (exact or b.target.has.unaligned_vectors)):
        return emit(b.index(address - lane.index), b.mask(mask))
    ragged = None
    if form is Form.VECTOR and (whole := _all_lanes(mask, lane)) is not None:
        emit(b.index(address - lane.index), b.mask(whole))  # only the last vector goes lane by lane
        complete = b.mask(whole)
        assert complete is not None
        ragged = b.let("invert", complete)
    with b.branch(ragged):
        return emit(b.spread(b.index(address), lane.extent), b.mask(mask))


def copy(b: Builder, to: Access, access: Access, lane: Var) -> None:
    """Global to shared memory, bypassing registers where the GPU can. Follow with `AwaitCopies`."""
    buffer, address, mask = access
    mask = merge_lanes(mask, lane)
    form = classify(buffer, address, lane, b.target)
    forward = form is Form.VECTOR and address.has_stride(lane, 1)
    whole = (forward or lane.extent == 1) and not any(condition.per_lane for condition in mask)
    size = lane.extent * buffer.dtype.itemsize
    if not b.target.has.async_copy or not whole or size not in (4, 8, 16):
        store(b, to, load(b, access, lane), lane)
        return
    with b.when(to.mask):
        where, first = b.index(to.address - lane.index), b.index(address - lane.index)
        b.emit(st.CopyAsync(to.buffer, where, b.use(buffer), first, lane.extent, b.mask(mask)))


def prefetch(b: Builder, access: Access, lane: Var) -> None:
    first = {lane: ix.ZERO}
    mask = ix.require((), *(condition.substitute(first) for condition in access.mask))
    index = b.index(access.address.substitute(first))
    b.emit(st.Prefetch(b.use(access.buffer), index, b.mask(mask)))


def _load(b: Builder, buffer: Buffer, address: Index, lanes: int, mask: Mask) -> Value:
    index, condition = b.index(address), b.mask(mask)
    b.use(buffer)
    if buffer.shared or buffer in b.overwritten:
        result = b.fresh(buffer.dtype, lanes)
        b.emit(st.Load(result, buffer, index, condition))
        return result
    depth = max(index.depth, condition.depth if condition else 0)
    key = (buffer, index, lanes, condition)
    return b.pure(key, buffer.dtype, lanes, depth, lambda v: st.Load(v, buffer, index, condition))


def _reversed(access: Access, lane: Var) -> Access:
    flip = {lane: lane.high - lane.index}
    mask = tuple(condition.substitute(flip) for condition in access.mask)
    return Access(access.buffer, access.address.substitute(flip), mask)


def merge_lanes(mask: Mask, lane: Var) -> Mask:
    """Where a bound falls between two vectors, test it once for the whole vector."""
    coarse = [(c // lane.extent if c.uses(lane) else c, c) for c in mask]
    return ix.require((), *(fine if merged.per_lane else merged for merged, fine in coarse))


def _extreme(condition: Index, lane: Var, best: bool) -> Index | None:
    """The condition at its best or worst lane, if it is linear in the lane."""
    stride = condition.stride(lane)
    if stride is None or sz.varies(stride) or (rest := condition - lane.index * stride).per_lane:
        return None
    return rest + (max if best else min)(0, stride * lane.high)


def _any_lane(mask: Mask, lane: Var) -> Mask:
    """A scalar mask that holds at least wherever one lane's does."""
    return ix.require((), *filter(None, (_extreme(condition, lane, True) for condition in mask)))


def _all_lanes(mask: Mask, lane: Var) -> Mask | None:
    worst = [_extreme(condition, lane, False) for condition in mask]
    return None if None in worst else ix.require((), *filter(None, worst)) or None


def _touches(mask: Mask, buffer: Buffer, first: Index, lanes: int) -> Mask:
    """`mask`, and one of the lanes from `first` is inside the buffer."""
    return ix.require(mask, first + (lanes - 1 - buffer.span.start), buffer.span.stop - 1 - first)
