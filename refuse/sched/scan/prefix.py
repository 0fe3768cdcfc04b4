"""A scan within a block: each element merged with all that come before it in its row."""

from refuse import index as ix, ir
from refuse.dtypes import is_float
from refuse.fusion.placement import ScheduledStage
from refuse.index import ZERO, Index
from refuse.kernel import statements as st
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value
from refuse.sched.common.evaluate import Evaluator
from refuse.sched.common.layout import Threads
from refuse.sched.reduction.accumulators import Accumulator, RunningState, State
from refuse.sched.reduction.allreduce import Scratch, is_upper, shuffle_distances


class Prefix(Accumulator):
    def identity(self, b: Builder, lanes: int) -> State:
        if self.op == "add" and is_float(self.source):  # unlike 0.0, this leaves -0.0 as it is
            return (b.spread(b.const(-0.0, self.dtype), lanes),)
        return super().identity(b, lanes)


class RunningScan:
    """A row's threads walk along it together, and `carry` the total so far."""

    def __init__(self, threads: Threads, member: ScheduledStage) -> None:
        assert isinstance(member.node, ir.Scan)
        self.threads, self.member, layout = threads, member, threads.layout
        self.accumulator = Prefix(member.node.op, member.node.dtype)
        nothing = self.accumulator.identity(threads.b, layout.lanes if layout.outer else 1)
        self.carry = RunningState(threads.b, self.accumulator, nothing)

    def term(self, evaluator: Evaluator) -> Value:
        b, accumulator, layout = evaluator.b, self.accumulator, self.threads.layout
        term = b.cast(evaluator.evaluate(self.member.source), accumulator.dtype)
        valid = b.mask(evaluator.coords.guards[layout.col])
        return b.spread(b.select(valid, term, accumulator.identity(b, 1)[0]), layout.lanes)

    def advance(self, evaluator: Evaluator, slot: Index) -> None:
        """Give the evaluator the scan's value where it is."""
        state = _scan(self.threads, self.carry, self.term(evaluator), slot)
        value = self.accumulator.result(evaluator.b, state)
        evaluator.results = {**evaluator.results, self.member.node: value}


def _scan(threads: Threads, carry: RunningState, term: Value, slot: Index) -> State:
    """Each element merged with all before it: in its vector, its warp, its block and the carry."""
    b, layout, accumulator = threads.b, threads.layout, carry.accumulator

    def merge(first: Value, second: Value) -> Value:
        return accumulator.merge(b, (first,), (second,))[0]

    total = term
    if not layout.outer:
        (blank,) = accumulator.identity(b, term.lanes)
        for k in range(term.lanes.bit_length() - 1):
            start = b.index(ZERO + term.lanes - 2**k, size=False)
            term = merge(b.let("window", blank, term, start), term)
        total = b.pick(term, (term.lanes - 1,))

    (before,) = carry.identity
    distances = shuffle_distances(threads)
    for distance in distances:  # the upper half of each pair comes after all of the lower half
        other = b.shuffle(total, distance)
        before = b.select(is_upper(b, distance), merge(other, before), before)
        total = merge(total, other)
    in_warp = 1 << len(distances)
    if layout.threads_per_row > in_warp:
        warp, warps = threads.in_row // in_warp, layout.threads_per_row // in_warp
        scratch = Scratch(threads, [(accumulator, (total,))], warps, slot)
        scratch.store(warp, where=ix.is_zero(threads.in_row % in_warp))
        b.emit(st.Barrier("block"))
        (total,) = carry.identity
        for k in range(scratch.parts):
            (theirs,) = scratch.read(0, ZERO + k)
            before = b.select(b.mask((warp - 1 - k,)), merge(theirs, before), before)
            total = merge(total, theirs)
    (so_far,) = carry.get()
    carry.set((merge(so_far, total),))
    return (merge(merge(so_far, before), term),)
