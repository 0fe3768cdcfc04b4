"""`evaluate`: an element of any array in the graph, as a value in a thread's registers.

The segmenter has decided where the walk stops, and a scheduler decides which thread asks for which
index. Pointwise bodies, the inputs of reductions and the epilogues of matmuls all come from here.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field, replace

from refuse import index as ix, ir, sizes as sz
from refuse.dtypes import BOOL, I32, I64, U8, U64, is_float, is_half, widened
from refuse.fusion.placement import IterationSpace, Role, ScheduledStage
from refuse.index import ZERO, Atom, Index, Mask, Var
from refuse.ir import Element, Node
from refuse.kernel import Buffer, statements as st
from refuse.kernel.builder import SCALAR, Builder
from refuse.kernel.statements import Value
from refuse.ops import APPROXIMATE, COMPARISONS, DISCONTINUOUS
from refuse.sched.common import memory, philox, positions
from refuse.sched.common.memory import Access
from refuse.sched.view import SegmentView

# Kernels set this word when an index array points out of range. The runtime provides it.
INDEX_ERROR = Buffer("index_error", I32, range(1), flag=True)

# A computation that yields the elements it needs and is sent their values. Written so, it reads
# like recursion and takes no stack, however deep the graph.
Computation = Generator[Element, Value, Value]


@dataclass(frozen=True)
class Coordinates:
    """Where a thread is: a value for each loop variable, valid where its guard holds."""

    values: Mapping[Atom, Index]
    guards: Mapping[Var, Mask] = field(default_factory=dict)
    lane: Var = SCALAR

    def moved(self, var: Var, value: Index, guard: Mask, lane: Var | None = None) -> Coordinates:
        values, guards = {**self.values, var: value}, {**self.guards, var: guard}
        return Coordinates(values, guards, lane or self.lane)

    @property
    def valid(self) -> Mask:
        return ix.require((), *(condition for guard in self.guards.values() for condition in guard))

    def mask(self, mask: Mask) -> Mask:
        return ix.require((), *(condition.substitute(self.values) for condition in mask))

    def reading(self, access: Access) -> Access:
        """A load, guarded only by the variables that it uses, so that it can be hoisted."""
        used = access.address.variables.union(*(c.variables for c in access.mask))
        relevant = (guard for var, guard in self.guards.items() if var in used or var.index == ZERO)
        guards = (condition for guard in relevant for condition in guard)
        mask = ix.require(self.mask(access.mask), *guards)
        return Access(access.buffer, access.address.substitute(self.values), mask)

    def writing(self, access: Access, only: Mask = ()) -> Access:
        mask = ix.require(self.mask(access.mask), *self.valid, *only)
        return Access(access.buffer, access.address.substitute(self.values), mask)


@dataclass
class Evaluator:
    b: Builder
    view: SegmentView
    space: IterationSpace
    coords: Coordinates
    results: Mapping[Node, Value] = field(default_factory=dict)  # of the kernel's own loops
    # Loads and stores that the scheduler serves itself, from registers or shared memory.
    sources: Mapping[Access, Callable[[], Value]] = field(default_factory=dict)
    sinks: Mapping[Access, Callable[[Value], None]] = field(default_factory=dict)
    _known: dict[Element, Value] = field(default_factory=dict)
    _reported: set[Value] = field(default_factory=set)

    def evaluate(self, wanted: Element) -> Value:
        """The element's value, with 16-bit floats as f32."""
        return self._as_read(wanted, self._exact(self.space.source_of(wanted)))

    def assume(self, values: Mapping[Element, Value]) -> None:
        """Take these elements as known."""
        self._known.update(values)

    def _exact(self, wanted: Element) -> Value:
        stack = [] if wanted in self._known else [(wanted, self._compute(wanted))]
        answered = None
        while stack:
            element, computation = stack[-1]
            answer = answered and self._as_read(answered, self._known[answered])
            try:
                needed = self.space.source_of(computation.send(answer))  # type: ignore[arg-type]
            except StopIteration as done:
                self._known[element] = done.value
                answered = stack.pop()[0]
                continue
            answered = needed if needed in self._known else None
            if answered is None:
                stack.append((needed, self._compute(needed)))
        return self._known[wanted]

    def _as_read(self, element: Element, value: Value) -> Value:
        must_round = self.view.is_rounded(element.node) and not self.view.is_loaded(element.node)
        return self.rounded(value, element.node) if must_round else value

    def write(
        self, members: Iterable[ScheduledStage], only: Mask = (), own: Mapping[Node, Mask] = {}
    ) -> None:
        """Store members. All are computed first, as one may overwrite what another reads."""
        members = list(members)
        if only and any(m.role is Role.ROW and self.view.overwrites(m) for m in members):
            with self.b.when(only):  # or the row's other threads would read what this one changes
                replace(self, _known={**self._known}, _reported=set()).write(members, (), own)
            return
        for member, value in [(member, self.stored_form(member)) for member in members]:
            access = self.view.destination(member)
            self.b.promise(access.buffer, member.node, member.node.size)
            if access in self.sinks:
                self.sinks[access](value)
            else:
                where = (*only, *self.coords.mask(own.get(member.node, ())))
                memory.store(self.b, self.coords.writing(access, where), value, self.coords.lane)

    def stored_form(self, member: ScheduledStage) -> Value:
        value = self._exact(member.result)
        return self.b.cast(value, self.view.bindings[member.node].buffer.dtype)

    def rounded(self, value: Value, node: Node) -> Value:
        """A 16-bit value as NumPy would hold it."""
        return self.b.widen(self.b.cast(value, node.dtype)) if is_half(node.dtype) else value

    def _compute(self, element: Element) -> Computation:
        node, b = element.node, self.b
        if self.view.is_loaded(node):
            return self._load(element)
        if node in self.results:
            value = b.cast(self.results[node], widened(node.dtype))
        elif isinstance(node, ir.Constant):
            value = b.const(node.value, widened(node.dtype), size=is_float(node.dtype))
        elif isinstance(node, ir.Scalar):
            value = b.parameter(node, widened(node.dtype))
        elif isinstance(node, ir.Iota):
            value = b.cast(b.index(element.index[0].substitute(self.coords.values)), I64)
        elif isinstance(node, ir.Pointwise):
            value = yield from self._pointwise(node, element)
        elif isinstance(node, ir.Gather):
            value = yield from self._gather(node, element)
        else:
            value = yield from self._rearranged(element)
        return value

    def _load(self, element: Element) -> Value:
        access = self.view.access(element)
        if access in self.sources:
            raw = self.sources[access]()
        else:
            raw = memory.load(self.b, self.coords.reading(access), self.coords.lane)
        if element.node.dtype == BOOL:
            return self.b.let("not_equal", raw, self.b.const(0, U8))
        return self.b.widen(raw)

    def _rearranged(self, element: Element) -> Computation:
        """A view passes its operand on. A pad or a concatenation picks by the operands' masks."""
        needs = [x for x in self.view.needs(element) if self.coords.mask(x.mask) != ix.NEVER]
        if not needs:  # a part that no thread wants
            return self.b.const(0, widened(element.node.dtype))
        value = yield needs[0]
        for needed in needs[1:]:
            own = tuple(condition for condition in needed.mask if condition not in element.mask)
            inside = self.b.mask(memory.merge_lanes(self.coords.mask(own), self.coords.lane))
            value = self.b.select(inside, (yield needed), value)
        return value

    def _pointwise(self, node: ir.Pointwise, element: Element) -> Computation:
        b, op, needs = self.b, node.op, self.view.needs(element)
        staged = self.view.staged
        if (op in COMPARISONS or op == "cast") and (value := self._of_positions(node, element)):
            return value
        if op == "philox":
            return (yield from self._random_word(*needs))
        for side, needed in enumerate(needs):
            if needed.node in staged.precision.contracted and needed.node not in staged.stages:
                return (yield from self._fused(op, side, needs))
        args = []
        for needed in needs:
            args.append((yield needed))
        if op in DISCONTINUOUS or (op == "cast" and not is_float(node.dtype)):
            args = [self.rounded(arg, needed.node) for arg, needed in zip(args, needs, strict=True)]
        if op in ("bitcast", "nextafter"):  # these work on the stored bits
            bits = [b.cast(arg, node.args[0].dtype) for arg in args]
            return b.widen(b.let(op, *bits, dtype=node.dtype))
        if ir.is_widening(node) and not is_float(args[0].dtype):
            return b.cast(args[0], widened(node.dtype))
        if op == "cast":
            return b.widen(b.cast(args[0], node.dtype))
        if op == "demote":
            return args[0]
        if op in APPROXIMATE and node in staged.precision.approximate:
            by_large = op == "divide" and _at_least_one(node.args[1])
            op = "divide_by_large" if by_large else APPROXIMATE[op]
        if op in ("divide", "sqrt") and self._may_idle(needs[-1]):  # zeros would take a slow path
            busy = b.mask(self.coords.guards[self.space.col])
            args = [b.select(busy, arg, b.const(1, arg.dtype)) for arg in args]
        return b.let(op, *args, dtype=widened(node.dtype))

    def _random_word(self, position: Element, seed: Element, offset: Element) -> Computation:
        state = (yield seed), (yield offset)
        if (index := self.view.position(position)) is None:
            return philox.at_values(self.b, (yield position), *state)
        index = index.substitute(self.coords.values)
        return philox.at_positions(self.b, index, self.coords.lane, *state)

    def _may_idle(self, element: Element) -> bool:
        """Whether threads past the end of every row compute this element too."""
        space, along = self.space, (i.uses(self.space.col) for i in element.index)
        has_rows = space.row.index != ZERO and not (space.products or self.b.target.has.serial)
        return has_rows and bool(self.coords.guards.get(space.col)) and any(along)

    def _of_positions(self, node: ir.Pointwise, element: Element) -> Value | None:
        """A comparison or a cast in index arithmetic, if its operands are made of positions."""
        sides = [element] if node.op == "cast" else self.view.needs(element)
        found = [index for side in sides if (index := self.view.position(side)) is not None]
        if len(found) < len(sides) or not any(index.terms for index in found):
            return None
        whole = ix.dot(found, (1, -1)[: len(found)]).substitute(self.coords.values)
        if node.op == "cast":
            return positions.converted(self.b, whole, node)
        return positions.compared(self.b, node.op, whole)

    def _fused(self, op: str, side: int, needs: list[Element]) -> Computation:
        """x * y + z, x * y - z or z - x * y, rounded once."""
        first, second = self.view.needs(needs[side])
        x, y, z = (yield first), (yield second), (yield needs[1 - side])
        if op == "subtract":
            x, z = (self.b.let("negative", x), z) if side == 1 else (x, self.b.let("negative", z))
        return self.b.let("fma", x, y, z)

    def _gather(self, node: ir.Gather, element: Element) -> Computation:
        *entries, source = self.view.needs(element)
        lookups = [i for i in node.lookups(element.index, element.mask) if isinstance(i, ix.Lookup)]
        for entry, lookup in zip(entries, lookups, strict=True):
            self.look_up(lookup, (yield entry), element.mask)
        return (yield source)

    def look_up(self, lookup: ix.Lookup, entry: Value, mask: Mask) -> Value:
        """Take an entry as an index. Returns whether it is out of range, and so reported and 0."""
        b, extent = self.b, lookup.high + 1
        wide, size, zero = b.cast(entry, I64), b.const(extent, I64, size=True), b.const(0, I64)
        if entry.dtype.kind == "i":
            wide = b.let("where", b.let("less", wide, zero), b.let("add", wide, size), wide)
        outside = b.let("greater_equal", b.cast(wide, U64), b.cast(size, U64))
        wanted = ix.require(self.coords.mask(mask), *self.coords.valid)
        report = b.both(outside, b.mask(memory.merge_lanes(wanted, self.coords.lane)))
        assert report is not None
        first, one = (b.spread(b.const(n, I32), report.lanes) for n in (0, 1))
        if report not in self._reported:
            b.emit(st.Store(b.use(INDEX_ERROR, write=True), first, one, report))
            self._reported.add(report)
        safe = b.cast(b.let("where", outside, zero, wide), I32 if sz.most(extent) < 2**31 else I64)
        values = {**self.coords.values, lookup: b.bind("entry", extent, safe)}
        self.coords = Coordinates(values, self.coords.guards, self.coords.lane)
        return outside


def _at_least_one(node: Node) -> bool:
    """Whether this is `1 + exp(x)`, the divisor of every sigmoid."""
    terms = node.operands if ir.is_op(node, "add") else ()
    one = any(isinstance(term, ir.Constant) and term.value >= 1 for term in terms)
    return one and any(ir.is_op(term, "exp") for term in terms)
