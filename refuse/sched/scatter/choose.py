"""Choosing how a scatter's updates are shared out between threads."""

from dataclasses import replace

from refuse import index as ix, ir, sizes as sz
from refuse.fusion.placement import IterationSpace
from refuse.graph import build, scatters
from refuse.index import ZERO, Index, Var, ceil_div, ceil_power
from refuse.kernel.builder import lane_variable
from refuse.passes import scatters as passes
from refuse.sched.buckets import guard_alignment
from refuse.sched.common import memory
from refuse.sched.common.layout import Layout, enough_splits
from refuse.sched.common.memory import Form
from refuse.sched.decisions import Chooser
from refuse.sched.scatter.build import ScatterConfig, Updates
from refuse.sched.view import SegmentView

CPU_VECTORS = 16  # of a row, for each block: a core then reads whole pages of the updates


def choose_scatter(view: SegmentView, chooser: Chooser) -> ScatterConfig:
    target, updates = view.target, _updates(view)
    row, col, node = updates.space.row, updates.space.col, updates.node
    is_own = isinstance(view.staged.initials[node], ir.Input | ir.Scatter)
    reason = "no later kernel reads the old values" if is_own else "it starts from a fresh array"
    chooser.decide("in place", is_own, reason)
    chooser.decide("collisions", *_collisions(updates))
    if updates.is_atomic:
        lanes, reason = 1, "an atomic adds one element"
    else:
        lanes, reason = _widest(updates), "it is the widest vector that an update fills, aligned"
    layout = Layout(row, col, chooser.decide("lanes", lanes, reason, ix.powers(1, lanes)))
    if target.has.serial:
        layout = replace(layout, splits=enough_splits(layout.vectors, CPU_VECTORS))
        return ScatterConfig(updates, layout, decisions=chooser.take())
    vectors, most = sz.estimate(layout.vectors), target.loads_in_flight
    unroll = min(most, ceil_div(vectors, target.warp)) if updates.runs else 1
    fast = min(target.threads, ceil_power(ceil_div(vectors, unroll)))
    unroll = min(unroll, ceil_div(vectors, fast))
    layout = replace(layout, fast=fast, thread_rows=target.threads // fast, unroll=unroll)
    layout = replace(layout, splits=enough_splits(layout.vectors, fast * unroll))
    return ScatterConfig(updates, layout, decisions=chooser.take())


def _updates(view: SegmentView) -> Updates:
    (flat,) = view.spaces
    node = flat.root.node
    assert isinstance(node, ir.Scatter)
    found, shape = scatters.footprint(node), node.updates.shape
    has_runs = node.runs is not None and bool(node.runs.shape)
    is_atomic = passes.is_atomic(node, found, view.target)
    serial = () if has_runs or is_atomic else found.colliding
    groups = serial, tuple(x for x in found.indexed if x not in serial), found.carried
    index: dict[int, Index] = {}
    variables = []
    for name, axes in zip(("step", "row", "col"), groups, strict=True):
        variables.append(Var(name, build.count(node.updates, axes)))
        digits = ix.unflatten(variables[-1].index, [shape[axis] for axis in axes])
        index.update(zip(axes, digits, strict=True))
    step, row, col = variables
    step = Var("step", row.extent) if has_runs else step
    own = tuple(index.get(axis, ZERO) for axis in range(len(shape)))
    return Updates(view, node, IterationSpace(row, col, flat.root), step, own, is_atomic)


def _collisions(updates: Updates) -> tuple[str, str]:
    if updates.is_atomic:
        return "atomic", "integers have the same sum in any order"
    if updates.runs:
        return "in runs", "the updates are sorted, and one thread takes those of an element"
    if sz.most(updates.step.extent) == 1:
        return "none", "each update has an element of its own"
    return "in order", f"each thread applies its {updates.step.extent:,} updates one after another"


def _widest(updates: Updates) -> int:
    target, col, access = updates.view.target, updates.space.col, updates.destination
    lanes = target.vector_bytes // access.buffer.dtype.itemsize
    if not target.has.serial:
        guard_alignment([access], lanes)

    def is_vector(lanes: int) -> bool:
        lane, vector = lane_variable(lanes), Var("vector", ceil_div(col.extent, lanes))
        address = access.address.substitute({col: vector.index * lanes + lane.index})
        form = memory.classify(access.buffer, address, lane, target)
        return form is Form.VECTOR and sz.is_multiple(col.extent, lanes)

    return next(n for n in ix.powers(1, lanes)[::-1] if n == 1 or is_vector(n))
