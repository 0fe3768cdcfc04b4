"""One pass along a tile's rows: evaluating each step's elements, and reducing them.

The main loops differ only in how they multiply. This is the same for all of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

from refuse import ir
from refuse.dtypes import BOOL, F32, is_half, widened
from refuse.index import Index, Var
from refuse.ir import Element
from refuse.kernel.builder import SCALAR
from refuse.kernel.statements import Value
from refuse.ops import DISCONTINUOUS
from refuse.passes.matmul_operands import stored_base
from refuse.sched.chain.rows import Rows
from refuse.sched.chain.walk import Step
from refuse.sched.common.evaluate import Coordinates, Evaluator
from refuse.sched.common.memory import Access
from refuse.sched.matmul.sums import LoadsAhead, Sums
from refuse.sched.reduction.accumulators import (
    Accumulator,
    ArgMax,
    OnlineSoftmax,
    RunningState,
    State,
)
from refuse.sched.reduction.allreduce import butterfly
from refuse.sched.reduction.online import Matcher, Reduction
from refuse.sched.reduction.passes import Pass

Read = Callable[[Index, Index, Index, Var], Value]  # from shared memory: see `Feed.read`


class _Peak:
    """The running maximum of each row of `term`, which the online reductions of it share."""

    def __init__(self, rows: Rows, term: Element) -> None:
        b, self.accumulator = rows.b, Accumulator("maximum", term.node.dtype)
        lowest = self.accumulator.identity(b, rows.lane.extent)
        self.running = [RunningState(b, self.accumulator, lowest) for _ in rows.numbers]
        columns = rows.sums.count * rows.share.stride
        self.terms = Sums.of(b, rows.share, self.accumulator.dtype, columns)  # of this step
        self.before: list[Value] = []
        self.after: list[Value] = []


class Sweep:
    """One pass along a tile's rows."""

    def __init__(self, rows: Rows, work: Pass, fed: Mapping[Access, Read]) -> None:
        self.fed = fed
        self.rows, self.work, self.b, self.chain = rows, work, rows.b, rows.chain
        b, view, space = self.b, self.chain.view, self.chain.space
        self.peaks = {x.term: _Peak(rows, x.term) for x in work.rows if x.power}
        self.matcher = Matcher(view, space)
        self.maxima = {x.member.node: peak for x in work.rows if (peak := self._peak_that_is(x))}
        self.folds = [x for x in work.rows if x.member.fold]
        self.others = [x for x in work.rows if not (x.member.fold or x.member.node in self.maxima)]
        self.running = {x: self._start(x) for x in self.others}
        columns = rows.sums.count * rows.share.stride
        self.weights = {
            x.node: Sums.of(b, rows.share, widened(x.stored), columns)
            for x in self.chain.folds_of([work])
        }
        for fold in self.folds:
            rows.folded[fold.member.node].clear()
        self.ahead = LoadsAhead(rows.sums)
        self.constants = [self._row_constants(row) for row in rows.numbers]

    def _peak_that_is(self, reduction: Reduction) -> _Peak | None:
        is_maximum = reduction.accumulator == Accumulator("maximum", reduction.term.node.dtype)
        return self.peaks.get(self.matcher.plain(reduction.term)) if is_maximum else None

    def _start(self, reduction: Reduction) -> list[RunningState]:
        """An online sum is a plain one here, as its maximum is kept apart."""
        b, accumulator = self.b, reduction.accumulator
        if isinstance(accumulator, OnlineSoftmax):
            accumulator = Accumulator("add", accumulator.sum_type)
        blank = tuple(b.spread(x, self.rows.lane.extent) for x in accumulator.identity(b, 1))
        return [RunningState(b, accumulator, blank) for _ in self.rows.numbers]

    def _row_constants(self, row: int) -> dict[Element, Value]:
        """Gathers that serve a whole row. Their checks would not leave the loop by themselves."""
        view, space = self.chain.view, self.chain.space
        roots = [x for reduction in self.work.rows for x in reduction.inputs]
        gathers = (x for x in view.elements(space, roots) if isinstance(x.node, ir.Gather))
        constant = [x for x in gathers if not any(i.uses(space.col) for i in x.index + x.mask)]
        evaluator = self.rows.evaluator(self.rows.at_row(row), row, {})
        return {element: evaluator.evaluate(element) for element in constant}

    def _at(self, step: Step, slot: Index, row: int) -> Coordinates:
        rows, n = self.rows, self.chain.frame.n
        coords = rows.at(self.chain.frame, rows.share, step.column, slot, row)
        return coords if step.is_masked else coords.moved(n, coords.values[n], ())

    def _evaluator(self, step: Step, slot: Index, row: int) -> Evaluator:
        b, rows = self.b, self.rows
        scores = {node: sums.get(slot, row) for node, sums in rows.scores.items()}
        evaluator = rows.evaluator(self._at(step, slot, row), row, scores)
        if row == 0:
            self.read = cache(partial(self._read, slot))  # so the rows share what is per column
        m = self.chain.frame.m
        fed = {x: partial(self.read, x, row if x.address.uses(m) else 0) for x in self.fed}
        evaluator.sources = self.ahead.sources(slot, row) | fed
        evaluator.assume(self.constants[row])
        if not step.is_masked:
            evaluator.assume({x: b.const(v, BOOL) for x, v in rows.config.masks.keeping.items()})
        return evaluator

    def _read(self, slot: Index, access: Access, row: int) -> Value:
        share = self.rows.share
        return self.fed[access](share.rows[row], slot * share.stride, share.column, share.lane)

    def _or_else(self, evaluator: Evaluator, value: Value, number: float) -> Value:
        """The value, or past the end of the row the number."""
        b, coords = self.b, evaluator.coords
        inside = b.mask(coords.guards[self.chain.frame.n])
        return b.spread(b.select(inside, value, b.const(number, value.dtype)), coords.lane.extent)

    @property
    def narrows_at_once(self) -> bool:
        """Whether the elements may be converted to 16 bits with no arithmetic before it."""
        view, work = self.chain.view, self.work
        if work.writes or not all(x.power for x in work.rows if x.member.fold):
            return True
        inputs = [x for reduction in work.rows for x in reduction.inputs]
        nodes = (x.node for x in view.elements(self.chain.space, inputs))
        converts = (x for x in nodes if ir.is_op(x, "cast", *DISCONTINUOUS))
        rounds = (x for x in converts if not ir.is_same_register(x))
        compares = (x.term.node for x in work.rows if isinstance(x.accumulator, ArgMax))
        return any(is_half(y.dtype) for x in (*rounds, *compares) for y in (x, *x.operands))

    def load_ahead(self, step: Step, room: int) -> None:
        (_, m, n), pattern = self.chain.frame, self.work.pattern(self.chain.view, self.chain.space)
        along = (x for x in pattern.loads if x.address.uses(n))
        loads = [x for x in along if not (x.has_lookup or x in self.fed)]
        self.ahead = LoadsAhead(self.rows.sums)
        loads.sort(key=lambda access: -pattern.bytes[access])
        self.ahead.load(loads, m, lambda slot, row: self._at(step, slot, row), room)

    def reduce(self, step: Step) -> None:
        """All the work on a step's elements, up to the weights that the folds multiply."""
        b, rows = self.b, self.rows
        for term, peak in self.peaks.items():
            self._raise_peak(step, term, peak)
        local = {x: self._start(x) for x in self.others}
        stores = rows.stores[0].only(map(self.chain.view.destination, self.work.writes))
        for slot, row, sinks in stores.sweep(rows.sums, rows.corner(step.column)):
            evaluator = replace(self._evaluator(step, slot, row), sinks=sinks)
            self._assume_powers(evaluator, slot, row)
            for reduction, states in local.items():
                self._add(evaluator, reduction, states[row])
            for fold in self.folds:
                weight = evaluator.evaluate(self._unrounded(fold.member.source))
                self.weights[fold.member.node].set(slot, row, self._or_else(evaluator, weight, 0))
            evaluator.write(self.work.writes)
        for reduction, states in self.running.items():
            for row, running in enumerate(states):
                if reduction.power:
                    (total,) = running.get()
                    running.set((b.let("multiply", total, self._decay(reduction, row, total)),))
                running.add(local[reduction][row].get(), ())

    def _unrounded(self, weight: Element) -> Element:
        """A weight is rounded as the fold takes it: the last fold may still need its place."""
        base, inner = stored_base(weight.node), self.matcher.plain(weight)
        narrows = ir.is_op(base, "cast") and is_half(base.dtype) and base.operands[0].dtype == F32
        return self.chain.view.needs(inner)[0] if narrows and inner.node is base else weight

    def _raise_peak(self, step: Step, term: Element, peak: _Peak) -> None:
        b, rows, accumulator = self.b, self.rows, peak.accumulator
        peak.before = [running.get()[0] for running in peak.running]
        lanes = rows.share.lane.extent
        tops = [RunningState(b, accumulator, (b.spread(x, lanes),)) for x in peak.before]
        with rows.sums.slots() as slot:
            for row, top in enumerate(tops):
                evaluator = self._evaluator(step, slot, row)
                value = self._or_else(evaluator, evaluator.evaluate(term), float("-inf"))
                peak.terms.set(slot, row, value)
                top.add((value,), ())
        for top, running in zip(tops, peak.running, strict=True):
            own = accumulator.across_lanes(b, top.get()) if rows.lane == SCALAR else top.get()
            running.set(butterfly(b, (accumulator, own), rows.share.distances)[1])
        peak.after = [running.get()[0] for running in peak.running]

    def _softmax(self, reduction: Reduction) -> OnlineSoftmax:
        assert isinstance(reduction.accumulator, OnlineSoftmax)
        return replace(reduction.accumulator, source=reduction.term.node.dtype)

    def _assume_powers(self, evaluator: Evaluator, slot: Index, row: int) -> None:
        """Each exponential is taken from the maximum so far, in place of the row's."""
        terms = {term: peak.terms.get(slot, row) for term, peak in self.peaks.items()}
        evaluator.assume(terms)
        for x in self.work.rows:
            if x.power:
                power = self._softmax(x).power(self.b, terms[x.term], self.peaks[x.term].after[row])
                evaluator.assume({x.power: power})

    def _decay(self, reduction: Reduction, row: int, like: Value) -> Value:
        """By how much this step's maximum has shrunk the earlier terms."""
        peak = self.peaks[reduction.term]
        factor = self._softmax(reduction).power(self.b, peak.before[row], peak.after[row])
        return self.b.cast(factor, like.dtype)

    def _add(self, evaluator: Evaluator, reduction: Reduction, running: RunningState) -> None:
        b, accumulator = self.b, running.accumulator
        if reduction.power:
            reduction = Reduction(reduction.member, accumulator, reduction.member.source)
        inside, is_outer = evaluator.coords.guards[self.chain.frame.n], self.rows.lane != SCALAR
        state = reduction.state(evaluator, at_once=not (inside or is_outer))
        if inside:
            pairs = zip(state, running.identity, strict=True)
            state = tuple(b.select(b.mask(inside), x, none) for x, none in pairs)
            state = state if is_outer else accumulator.across_lanes(b, state)
        running.add(state, (), in_order=reduction.position == self.chain.frame.n.index)

    def rescale(self, step: Step) -> None:
        """Bring the folds' sums to this step's maximum. No product may be adding to them."""
        for fold in (x for x in self.folds if x.power and not step.is_first):
            sums = self.rows.folded[fold.member.node]
            with sums.slots() as slot:
                for row in self.rows.numbers:
                    total = sums.get(slot, row)
                    decay = self._decay(fold, row, total)
                    sums.set(slot, row, self.b.let("multiply", total, decay))

    def finish(self) -> None:
        b, rows = self.b, self.rows

        def peak_of(reduction: Reduction, row: int) -> State:
            own = self.peaks[reduction.term].running[row].get() if reduction.power else ()
            return tuple(b.cast(x, reduction.accumulator.dtype) for x in own)

        for row in rows.numbers:
            for node, peak in self.maxima.items():
                rows.keep(node, peak.accumulator, peak.running[row].get(), row)
            for x, running in self.running.items():
                own = running[row].accumulator, running[row].get()
                _, state = butterfly(b, own, rows.share.distances)
                rows.keep(x.member.node, x.accumulator, (*peak_of(x, row), *state), row)
        for x in self.folds:
            peaks = [peak_of(x, row) for row in rows.numbers]
            rows.fold_states[x.member.node] = x.accumulator, peaks
