"""Writing kernel IR.

The builder numbers values: asked twice for one computation, it answers with the first result. And
it puts each computation in the outermost loop that its operands allow. So schedulers ask for what
they need where they need it, and neither repeats nor loop invariants cost anything.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from refuse import sizes as sz
from refuse.dtypes import BOOL, I32, I64, DType, exact_text, widened, wrapped
from refuse.index import ZERO, Atom, Div, Index, Mask, Var, ceil_div
from refuse.kernel import Buffer, Kernel, Target, statements as st
from refuse.kernel.statements import Const, Registers, Statement, Value
from refuse.ops import PREDICATES

Make = Callable[[Value], Statement]  # the statement that defines a value


@dataclass
class _Scope:
    floor: int  # nothing is hoisted above this depth: out of a branch
    body: list[Statement] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)


class Builder:
    def __init__(self, target: Target, grid: int, block: int, overwritten: set[Buffer]) -> None:
        self.target, self.overwritten = target, overwritten
        self.reread: set[Buffer] = set()  # that a thread loads at several places
        self.kernel = Kernel("", grid, block, [], [], set())
        self.parameters: dict[Any, Value] = {}  # the graph's scalars
        self.sizes: dict[tuple[int, DType], Value] = {}  # those that vary, which are passed too
        self._scopes = [_Scope(0, self.kernel.body)]
        self._known: dict[Hashable, Value] = {}
        self.stored: set[Any] = set()  # the keys of its promises
        self._unrolled: set[Atom] = set()
        self._exchanges: dict[tuple[DType, int], Buffer] = {}  # that stand in for shuffles
        self._names = 0
        self.thread = self.bind("thread", block, self.let("thread", dtype=I32))
        self.block = self.bind("block", grid, self.let("block", dtype=I32))

    # Statements

    def emit(self, statement: Statement) -> None:
        self._scopes[-1].body.append(statement)

    def fresh(self, dtype: DType, lanes: int = 1) -> Value:
        """The result of a statement that must stay where it is emitted."""
        return Value(dtype, lanes, len(self._scopes) - 1)

    def pure(self, key: Hashable, dtype: DType, lanes: int, depth: int, make: Make) -> Value:
        """The result of a statement that depends only on operands as deep as `depth`."""
        if key not in self._known:
            value = Value(dtype, lanes, max(depth, self._scopes[-1].floor))
            self._scopes[value.depth].body.append(make(value))
            self._remember(key, value)
        return self._known[key]

    def _remember(self, key: Hashable, value: Value, depth: int = 0) -> Value:
        self._known[key] = value
        self._scopes[max(value.depth, depth)].keys.append(key)
        return value

    @contextmanager
    def scope(self, branch: bool = False) -> Iterator[list[Statement]]:
        scope = _Scope(len(self._scopes) if branch else self._scopes[-1].floor)
        self._scopes.append(scope)
        yield scope.body
        for key in self._scopes.pop().keys:
            self._known.pop(key, None)

    @contextmanager
    def loop(self, name: str, count: int, unrolled: bool = False) -> Iterator[Index]:
        if sz.least(count) == sz.most(count) == 1:
            yield ZERO
            return
        unrolled = unrolled and self.target.has.unrolling and not sz.varies(count)
        with self.scope() as body:
            counter = self.fresh(I32 if sz.most(count) < 2**31 else I64)
            index = self.bind(name, count, counter)
            self._unrolled.update(index.variables if unrolled else ())
            yield index
        self.emit(st.For(counter, self.const(count, counter.dtype, not unrolled), body, unrolled))

    @contextmanager
    def loop_between(self, name: str, start: Value, stop: Value, extent: int) -> Iterator[Index]:
        """A loop whose bounds are known only when it runs. `stop` is at most `extent`."""
        count = self.let("subtract", stop, start)
        with self.scope() as body:
            counter = self.fresh(I32)
            yield self.bind(name, extent, self.let("add", counter, start))
        self.emit(st.For(counter, count, body, False))

    @contextmanager
    def when(self, mask: Mask) -> Iterator[None]:
        with self.branch(self.mask(mask)):
            yield

    @contextmanager
    def branch(self, condition: Value | None) -> Iterator[None]:
        if condition is None:
            yield
            return
        with self.scope(branch=True) as body:
            yield
        self.emit(st.If(condition, body))

    # Values

    def const(self, number: Any, dtype: DType, size: bool = False) -> Value:
        if sz.varies(number):
            return self.sizes.setdefault((number, dtype), Value(dtype))
        key = (exact_text(number), dtype, size)
        return self._known.get(key) or self._remember(key, Const(dtype, number=number, size=size))

    def let(
        self,
        op: str,
        *args: Value,
        dtype: DType | None = None,
        lanes: int = 1,
        no_wrap: bool = False,
    ) -> Value:
        if dtype is None:
            dtype = BOOL if op in PREDICATES else args[1 if op == "where" else 0].dtype
        depth = 0
        for arg in args:
            lanes, depth = max(lanes, arg.lanes), max(depth, arg.depth)
        key = (op, args, dtype, lanes)
        return self.pure(key, dtype, lanes, depth, lambda v: st.Let(v, op, args, no_wrap))

    def at_most(self, name: str, index: Index, limit: int) -> Index:
        wanted = self.index(index)
        least = self.let("minimum", wanted, self.const(limit, wanted.dtype, size=True))
        return self.bind(name, limit + 1, least)

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self.let("cast", value, dtype=dtype)

    def widen(self, value: Value) -> Value:
        """A 16-bit float as f32. Casting that back is then known to give `value` again."""
        wide = self.cast(value, widened(value.dtype))
        if wide is not value:
            self._remember(("cast", (wide,), value.dtype, value.lanes), value, wide.depth)
        return wide

    def select(self, condition: Value | None, value: Value, otherwise: Value) -> Value:
        return value if condition is None else self.let("where", condition, value, otherwise)

    def both(self, first: Value | None, second: Value | None) -> Value | None:
        return self.let("bitwise_and", first, second) if first and second else first or second

    def pick(self, value: Value, lanes: range | tuple[int, ...]) -> Value:
        """Some lanes of a vector. A scalar stands for all of its lanes, and stays as it is."""
        return value if value.lanes == 1 else self._pick(value, tuple(lanes))

    def spread(self, value: Value, lanes: int) -> Value:
        return value if value.lanes == lanes else self._pick(value, (0,) * lanes)

    def _pick(self, value: Value, lanes: tuple[int, ...]) -> Value:
        key, dtype = (value, lanes), value.dtype
        return self.pure(key, dtype, len(lanes), value.depth, lambda v: st.Pick(v, value, lanes))

    def shuffle(self, value: Value, distance: int) -> Value:
        result = self.fresh(value.dtype, value.lanes)
        if self.target.has.shuffles:
            self.emit(st.Shuffle(result, value, distance))
            return result
        kind = value.dtype, value.lanes
        if kind not in self._exchanges:
            length = self.kernel.block * value.lanes
            self._exchanges[kind] = self.shared("exchange", value.dtype, length)
        own = self.index(self.thread * value.lanes, size=False)
        other = self.let("bitwise_xor", own, self.const(distance * value.lanes, I32))
        self.emit(st.Store(self._exchanges[kind], own, value, None))
        self.emit(st.Barrier("block"))
        self.emit(st.Load(result, self._exchanges[kind], other, None))
        self.emit(st.Barrier("block"))
        return result

    def get(self, registers: Registers, slot: Index = ZERO) -> Value:
        result = self.fresh(registers.dtype, registers.lanes)
        self.emit(st.Get(result, registers, self.index(slot, size=False)))
        return result

    def set(self, registers: Registers, value: Value, slot: Index = ZERO) -> None:
        self.emit(st.Set(registers, self.index(slot, size=False), value))

    def variable(self, first: Value) -> Registers:
        registers = Registers(first.dtype, first.lanes, 1)
        self.set(registers, first)
        return registers

    # Indices

    def bind(self, name: str, extent: int, value: Value) -> Index:
        """A new index variable that stands for `value`, which must lie in `range(extent)`."""
        self._names += 1
        var = Var(f"{name}{self._names:04}", extent, per_lane=value.lanes > 1)
        self._remember(var, value)
        return var.index

    def index(self, index: Index, size: bool = True) -> Value:
        """An index as an integer: of 32 bits if its bounds prove that enough.

        Only the whole is exact. Terms and partial sums may wrap, unless they are marked otherwise.
        """
        dtype = I32 if _fits_32_bits(*index.bounds) else I64
        # Invariant terms come first, to be hoisted. An unrolled loop's come last: they are offsets.
        steps = [(x, k) for x, k in index.terms if x in self._unrolled]
        terms = [self._scaled(x, k, dtype, size) for x, k in index.terms if x not in self._unrolled]
        terms.sort(key=lambda term: (term.lanes, term.depth))
        if not sz.same(index.const, 0) or not index.terms:
            terms.append(self._integer(index.const, dtype, size))
        offsets = [self._scaled(x, k, dtype, size) for x, k in steps]
        total = terms[0] if terms else offsets.pop(0)
        for term in terms[1:]:
            total = self.let("add", total, term)
        no_wrap = bool(offsets) and _adds_without_wrapping(index, Index(tuple(steps)))
        for offset in offsets:
            total = self.let("add", total, offset, no_wrap=no_wrap)
        return total

    def literal_part(self, index: Index) -> Index:
        """The terms that are literals once loops are unrolled and vectors are split."""
        terms = (term for term in index.terms if term[0] in self._unrolled or _is_lane(term[0]))
        return Index(tuple(terms))

    def mask(self, mask: Mask) -> Value | None:
        """A mask as a bool, or None if it always holds."""
        result = None
        for condition in mask:
            terms, limit, op = Index(condition.terms), -condition.const, "greater_equal"
            if terms.terms and sz.most(terms.terms[0][1]) < 0:
                terms, limit, op = terms * -1, -limit, "less_equal"
            value = self.index(terms)
            value = value if _fits_32_bits(limit, limit) else self.cast(value, I64)
            result = self.both(result, self.let(op, value, self.const(limit, value.dtype, True)))
        return result

    def _integer(self, number: int, dtype: DType, size: bool = True) -> Value:
        return self.const(wrapped(number, dtype), dtype, size)

    def _scaled(self, atom: Atom, k: int, dtype: DType, size: bool) -> Value:
        value = self.cast(self._known.get(atom) or self._atom(atom), dtype)
        if sz.same(k, 1):
            return value
        return self.let("multiply", value, self._integer(k, dtype, size))

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Var):
            assert atom.per_lane, f"{atom} is not bound"
            return self.let("lane", dtype=I32, lanes=atom.extent)
        assert isinstance(atom, Div), atom
        # Lifting makes the numerator non-negative.
        lift = -atom.low if sz.most(atom.low) <= 0 else max(0, -sz.least(atom.low))
        if not sz.varies(lift) and lift * sz.most(atom.divisor) >= 2**61:
            lift = max(0, -atom.low)  # one lift for all sizes would overflow, so this is a guard
        value = self._quotient(self.index(atom.numerator + lift * atom.divisor), atom.divisor)
        if not sz.same(lift, 0):
            value = self.let("subtract", value, self._integer(lift, value.dtype))
        return self._remember(atom, value)

    def _quotient(self, x: Value, divisor: Any) -> Value:
        x = x if sz.most(divisor) < 2**31 else self.cast(x, I64)
        if not sz.varies(divisor):
            return self.let("quotient", x, self._integer(divisor, x.dtype))
        # Dividing by a parameter is slow, so the host turns it into a multiplication and a shift.
        # With x doubled, that holds for a divisor of 1 too.
        multiplier, shift = (
            self.const(divisor.region.derived(name, divisor, 8 * x.dtype.itemsize), x.dtype)
            for name in ("multiplier", "shift")
        )
        high = self.let("high_product", self.let("add", x, x), multiplier)
        return self.let("right_shift", high, shift)

    # Memory

    def use(self, buffer: Buffer, write: bool = False) -> Buffer:
        """Make a global buffer one of the kernel's arguments."""
        if not buffer.shared and buffer not in self.kernel.buffers:
            self.kernel.buffers.append(buffer)
        if write and not buffer.shared:
            self.kernel.written.add(buffer)
        return buffer

    def promise(self, buffer: Buffer, key: Hashable, elements: int) -> None:
        """Note, once per `key`, that the launch as a whole stores so many elements."""
        if key not in self.stored:
            self.stored.add(key)
            self.kernel.promised[buffer] = self.kernel.promised.get(buffer, 0) + elements

    def parameter(self, key: Hashable, dtype: DType) -> Value:
        return self.parameters.setdefault(key, Value(dtype))

    def shared(self, name: str, dtype: DType, length: int, alignment: int = 16) -> Buffer:
        assert not sz.varies(length), f"{length} elements of shared memory"
        offset = ceil_div(self.kernel.shared_bytes, alignment) * alignment
        self.kernel.shared_bytes = offset + length * dtype.itemsize
        return Buffer(name, dtype, range(length), shared=True, offset=offset)


def _is_lane(atom: Atom) -> bool:
    return isinstance(atom, Var) and atom.name == SCALAR.name


def _fits_32_bits(low: int, high: int) -> bool:
    return sz.least(low) >= -(2**31) and sz.most(high) < 2**31


def _adds_without_wrapping(index: Index, steps: Index) -> bool:
    """Whether 32 bits hold the rest of an index and its `steps`, and every sum on the way."""
    (low, high), (least, most) = (index - steps).bounds, steps.bounds
    return _fits_32_bits(least, most) and _fits_32_bits(low + least, high + most)


def lane_variable(lanes: int) -> Var:
    """The index variable that counts a vector's lanes. It needs no binding."""
    return Var("~lane", lanes, per_lane=True)


SCALAR = lane_variable(1)
