"""What several schedulers choose: the width of their vectors, and their occupancy."""

from collections import Counter
from typing import NamedTuple

from refuse import index as ix, sizes as sz
from refuse.fusion.placement import IterationSpace
from refuse.index import ZERO, Index, Var, ceil_div
from refuse.kernel import Target
from refuse.kernel.builder import lane_variable
from refuse.phrases import counted
from refuse.sched.buckets import guard_alignment
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.memory import Form, classify
from refuse.sched.common.pieces import pieces_of
from refuse.sched.decisions import Chooser
from refuse.sched.view import SegmentView

MAX_LANES = 16
BUSY = 5  # instructions for each byte moved
OVERHEAD = 3  # instructions per vector for its index and its bounds
REGISTER_CAPS = (32, 40, 64, 80, 128, 255)


class Vectors(NamedTuple):
    cost: float  # about how many instructions the accesses take per element
    lanes: int
    head: Index | None  # see Layout
    reason: str


def least_cost(pattern: AccessPattern, lanes: int) -> float:
    """Instructions per element if every access is one aligned vector."""
    return (OVERHEAD + len(pattern.bytes)) / lanes


def widest(pattern: AccessPattern, target: Target) -> int:
    size = max((access.buffer.dtype.itemsize for access in pattern.major), default=4)
    return min(MAX_LANES, target.vector_bytes // size)


def cheapest_vectors(
    pattern: AccessPattern, target: Target, var: Var, peel: bool = True
) -> Vectors:
    """The cheapest way to run vectors along `var`. Without `peel`, a last vector may be ragged."""
    options = []
    for lanes in reversed(_widths(pattern, target, var.extent)):
        options.append(_with_lanes(pattern, target, var, lanes, peel))
        if min(option.cost for option in options) <= 2 * least_cost(pattern, lanes):
            break  # half as many lanes cannot beat this
    return min(options, key=lambda option: option.cost)


def dynamic_vectors(
    pattern: AccessPattern, target: Target, var: Var, is_large: bool, peel: bool
) -> Vectors:
    """For an extent that varies. Only in a large array is its alignment worth a second kernel."""
    lanes = _widths(pattern, target, var.extent)[-1]
    if target.has.unaligned_vectors:
        return _priced(pattern, target, var, lanes, None)
    if not is_large:
        return Vectors(least_cost(pattern, 1), 1, None, "the width varies, and alignment with it")
    guard_alignment(list(pattern.bytes), lanes, var.extent)
    return cheapest_vectors(pattern, target, var, peel)


def decide_vectors(
    chooser: Chooser,
    pattern: AccessPattern,
    target: Target,
    var: Var,
    best: Vectors,
    peel: bool = True,
) -> Vectors:
    options = _widths(pattern, target, var.extent)
    limit = f"a vector is a power of two, within {target.vector_bytes} B and a row's length"
    lanes = chooser.decide("lanes", best.lanes, best.reason, options, limit)
    return best if lanes == best.lanes else _with_lanes(pattern, target, var, lanes, peel)


def _widths(pattern: AccessPattern, target: Target, extent: int) -> list[int]:
    return ix.powers(1, min(sz.most(extent), widest(pattern, target)))


def _with_lanes(
    pattern: AccessPattern, target: Target, var: Var, lanes: int, peel: bool
) -> Vectors:
    """Peel a row's tail if it is ragged, and its head too if aligning the main access pays."""
    heads = [ZERO if peel and not sz.is_multiple(var.extent, lanes) else None]
    aligns = peel and not target.has.unaligned_vectors
    for main in pattern.worth_aligning if aligns else ():
        start = main.address - var.index + main.buffer.misalignment
        is_aligned = start.is_multiple_of(lanes) or start.has_lookup
        if main.address.has_stride(var, 1) and not is_aligned and var.extent >= lanes:
            heads.insert(len(heads) - 1, (start * -1) % lanes)
    priced = (_priced(pattern, target, var, lanes, head) for head in heads)
    return min(priced, key=lambda option: option.cost)


def _priced(
    pattern: AccessPattern, target: Target, var: Var, lanes: int, head: Index | None
) -> Vectors:
    lane = lane_variable(lanes)
    vector = Var("vector", max(2, sz.estimate(var.extent) // lanes))
    trial = {var: (head or ZERO) + vector.index * lanes + lane.index}
    cost, forms, fetched = float(OVERHEAD), Counter[str](), set[object]()
    loads = Counter(access.buffer for access in pattern.loads)
    for access in pattern.bytes:
        if not access.address.uses(var):
            continue
        buffer, address = access.buffer, access.address.substitute(trial)
        stored = access in pattern.stores
        form = classify(buffer, address, lane, target)
        may_pick = not stored and form is not Form.VECTOR
        pieces = pieces_of(buffer, address, lane, target) if may_pick else None
        if pieces and (len(pieces) < lanes or loads[buffer] > 1):
            fresh = {(buffer, piece.start) for piece in pieces} - fetched
            cost, fetched = cost + 2 * len(fresh), fetched | fresh
            forms["out of nearby vectors" if form is Form.PER_LANE else form.value] += 1
            continue
        if form is Form.PER_LANE or (stored and form is Form.SHIFTED):
            # Neighbouring threads are a vector apart, so an access wastes most of its sectors.
            is_cached = not pattern.stores and ix.step_of(access.address, var) == 1
            cost += lanes * (8 if stored else 5 if access in pattern.major and not is_cached else 2)
        else:
            cost += 4 if form is Form.SHIFTED else 1
        forms[form.value] += 1
    counts = (f"{counted(n, 'array')} {how}" for how, n in forms.items())
    reason = "that moves " + " and ".join(counts)
    if not forms:
        reason = "no access depends on it"
    elif lanes == 1:
        reason = "wider vectors would be scattered or misaligned, or too long"
    if head is not None:
        cost += 2 * least_cost(pattern, 1) * lanes**2 / sz.estimate(var.extent)
        reason += "; row ends are peeled"
    return Vectors(cost / lanes, lanes, head, reason)


def is_busy(view: SegmentView, space: IterationSpace, pattern: AccessPattern) -> bool:
    """Whether there is more arithmetic than memory surely hides."""
    each = view.instructions_in(space) + len(pattern.loads)
    elements = sz.estimate(space.row.extent * space.col.extent)
    return each * elements > BUSY * sz.estimate(pattern.traffic)


def occupancy(target: Target, block: int, registers: int) -> int:
    """How many blocks fit on an SM at once, if each thread has so many registers."""
    threads = min(target.register_file // registers, target.resident_threads)
    return max(1, min(threads // block, target.max_blocks_per_sm))


def decide_occupancy(chooser: Chooser, target: Target, block: int, registers: int = 64) -> int:
    """The blocks per SM of a kernel's launch bounds, or 0 for none.

    Told nothing, ptxas aims at 32 registers, and to get there issues loads one at a time.
    """
    if not target.has.launch_bounds:
        return 0
    reason = f"occupancy is then {occupancy(target, block, registers) * block:,} threads per SM"
    fitting = (n for n in REGISTER_CAPS if n * block <= target.register_file)
    limit = f"an SM shares out {target.register_file:,} registers in these steps"
    return occupancy(target, block, chooser.decide("registers", registers, reason, fitting, limit))


def even_parts(steps: int, parts: int) -> int:
    """The fewest parts that are no longer than `parts` would be, so that none is left empty."""
    return ceil_div(steps, ceil_div(steps, max(1, parts)))
