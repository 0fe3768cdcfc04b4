"""How each kind of reduction turns elements into a state, and merges two states.

A state is a tuple of values. The same `merge` serves within a thread, between the threads of a
warp, a block or a cluster, and between launches.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from refuse import ops, sizes as sz
from refuse.dtypes import F32, F64, I32, I64, DType, is_float, widened
from refuse.index import ZERO, Index, Mask, Var
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Registers, Value

State = tuple[Value, ...]


def working_type(dtype: DType) -> DType:
    """Narrow integers and bools are reduced in 32 bits, the width of a register."""
    return widened(dtype) if is_float(dtype) or dtype.itemsize >= 4 else I32


def reduce_lanes(b: Builder, op: str, value: Value) -> Value:
    while value.lanes > 1:
        half = value.lanes // 2
        value = b.let(op, b.pick(value, range(half)), b.pick(value, range(half, 2 * half)))
    return value


@dataclass(frozen=True)
class Accumulator:
    """A reduction by an op, whose state is the result so far."""

    op: str
    source: DType
    wide: bool = field(default=False, kw_only=True)  # whether floats are summed in float64

    @property
    def symmetric(self) -> bool:
        """Whether merge(a, b) and merge(b, a) have the same bits."""
        return self.op in ops.COMMUTATIVE or self.op in ("maximum", "minimum")

    @property
    def dtype(self) -> DType:
        is_wide = self.wide and self.op == "add" and is_float(self.source)
        return F64 if is_wide else working_type(self.source)

    def identity(self, b: Builder, lanes: int) -> State:
        number = ops.identity(self.op, self.source)
        return (b.spread(b.const(number, self.dtype), lanes),)

    def each(self, b: Builder, x: Value, position: Index) -> State:
        """A state of each lane on its own."""
        return (x,)

    def together(self, b: Builder, x: Value, position: Index, lane: Var) -> State:
        """One state of all the lanes."""
        return self.across_lanes(b, self.each(b, x, position))

    def merge(self, b: Builder, first: State, second: State) -> State:
        return (b.let(self.op, first[0], second[0]),)

    def append(self, b: Builder, first: State, later: State) -> State:
        """`merge`, where it is known which terms come later."""
        return self.merge(b, first, later)

    def result(self, b: Builder, state: State) -> Value:
        return b.cast(state[0], widened(self.source))

    def across_lanes(self, b: Builder, state: State) -> State:
        """Merge the lanes of a state, half with half."""
        while (half := max(value.lanes for value in state) // 2) > 0:
            lower = tuple(b.pick(value, range(half)) for value in state)
            upper = tuple(b.pick(value, range(half, 2 * half)) for value in state)
            state = self.merge(b, lower, upper)
        return state


@dataclass(frozen=True)
class ArgMax(Accumulator):
    """`argmax` or `argmin`: the best value and its position. NaN wins, and then the first."""

    length: int

    @property
    def _position_type(self) -> DType:
        return I32 if sz.most(self.length) < 2**31 else I64

    def identity(self, b: Builder, lanes: int) -> State:
        """If nothing beats the worst of all values, every term is that, and the first wins."""
        return (*super().identity(b, lanes), b.spread(b.const(0, self._position_type), lanes))

    def each(self, b: Builder, x: Value, position: Index) -> State:
        return x, b.spread(b.cast(b.index(position), self._position_type), x.lanes)

    def together(self, b: Builder, x: Value, position: Index, lane: Var) -> State:
        if not position.has_stride(lane, 1):
            return super().together(b, x, position, lane)
        # The lanes are in order, so a tie keeps the earlier one without comparing positions.
        best, where = b.pick(x, (0,)), b.const(0, self._position_type)
        for k in range(1, x.lanes):
            wins = self._beats(b, b.pick(x, (k,)), best)
            best = b.select(wins, b.pick(x, (k,)), best)
            where = b.select(wins, b.const(k, where.dtype), where)
        return best, b.let("add", b.cast(b.index(position - lane.index), where.dtype), where)

    def merge(self, b: Builder, first: State, second: State) -> State:
        earlier = b.let("less", second[1], first[1])
        holds = b.let("invert", self._beats(b, first[0], second[0]))
        on_a_tie = b.let("bitwise_and", earlier, holds)
        wins = b.let("bitwise_or", self._beats(b, second[0], first[0]), on_a_tie)
        return tuple(b.select(wins, new, old) for old, new in zip(first, second, strict=True))

    def append(self, b: Builder, first: State, later: State) -> State:
        wins = self._beats(b, later[0], first[0])
        return tuple(b.select(wins, new, old) for old, new in zip(first, later, strict=True))

    def result(self, b: Builder, state: State) -> Value:
        return b.cast(state[1], I64)

    def _beats(self, b: Builder, x: Value, best: Value) -> Value:
        no_better = b.let("less_equal" if self.op == "maximum" else "greater_equal", x, best)
        better = b.let("invert", no_better)
        if not is_float(x.dtype):
            return better
        return b.let("bitwise_and", better, b.let("equal", best, best))


@dataclass(frozen=True)
class Welford(Accumulator):
    """`sum((x - mean(x))**2)` in one pass, as (count, mean, that sum). Chan's rule merges two."""

    @property
    def symmetric(self) -> bool:
        return False

    def identity(self, b: Builder, lanes: int) -> State:
        zero = b.const(0.0, self.dtype)
        return zero, b.spread(zero, lanes), b.spread(zero, lanes)  # all lanes have one count

    def each(self, b: Builder, x: Value, position: Index) -> State:
        return b.const(1.0, self.dtype), x, b.let("subtract", x, x)  # NaN if x is not finite

    def together(self, b: Builder, x: Value, position: Index, lane: Var) -> State:
        mean = b.let("multiply", reduce_lanes(b, "add", x), b.const(1 / x.lanes, self.dtype))
        deviation, squares = b.let("subtract", x, mean), b.const(0.0, self.dtype)
        for k in range(x.lanes):
            squares = b.let("fma", b.pick(deviation, (k,)), b.pick(deviation, (k,)), squares)
        return b.const(float(x.lanes), self.dtype), mean, squares

    def merge(self, b: Builder, first: State, second: State) -> State:
        count = b.let("add", first[0], second[0])
        divide = "approx_divide" if self.dtype == F32 else "divide"  # it only weighs a difference
        share = b.let(divide, second[0], count)
        share = b.select(b.let("equal", second[0], count), b.const(1.0, self.dtype), share)
        gap = b.let("subtract", second[1], first[1])
        weighted = b.let("multiply", gap, b.let("multiply", first[0], share))
        squares = b.let("fma", weighted, gap, b.let("add", first[2], second[2]))
        return count, b.let("fma", gap, share, first[1]), squares

    def result(self, b: Builder, state: State) -> Value:
        return b.cast(state[2], widened(self.source))


@dataclass(frozen=True)
class OnlineSoftmax(Accumulator):
    """`sum(exp((x - max(x)) * scale) * w)` in one pass, as (max, that sum).

    The sum is rescaled when the maximum grows. If that is `floored`, it counts as finite in a row
    of -inf, whose sum is then 0 and not NaN.
    """

    scale: float = 1.0
    floored: bool = False

    @property
    def dtype(self) -> DType:
        """Of the terms and their maximum. Only their sum may be wider."""
        return working_type(self.source)

    @property
    def sum_type(self) -> DType:
        return super().dtype

    def identity(self, b: Builder, lanes: int) -> State:
        lowest, zero = b.const(float("-inf"), self.dtype), b.const(0.0, self.sum_type)
        return b.spread(lowest, lanes), b.spread(zero, lanes)

    def each(self, b: Builder, x: Value, position: Index) -> State:
        return x, b.spread(b.const(1.0, self.sum_type), x.lanes)

    def together(self, b: Builder, x: Value, position: Index, lane: Var) -> State:
        return self.weighted(b, x, None)

    def weighted(self, b: Builder, x: Value, weight: Value | None) -> State:
        """One state of all the lanes."""
        peak = reduce_lanes(b, "maximum", x)
        terms = self._exp(b, x, peak)
        return peak, reduce_lanes(b, "add", b.let("multiply", terms, weight) if weight else terms)

    def merge(self, b: Builder, first: State, second: State) -> State:
        peak = b.let("maximum", first[0], second[0])
        scaled = [b.let("multiply", total, self._exp(b, x, peak)) for x, total in (first, second)]
        return peak, b.let("add", *scaled)

    def result(self, b: Builder, state: State) -> Value:
        peak, total = state[0], b.cast(state[1], self.dtype)
        nothing = b.let("subtract", peak, peak)  # or NaN, for an infinite peak
        return total if self.floored else b.let("add", total, nothing)

    def _exp(self, b: Builder, x: Value, peak: Value) -> Value:
        return b.cast(self.power(b, x, peak), self.sum_type)

    def power(self, b: Builder, x: Value, peak: Value) -> Value:
        """`exp((x - peak) * scale)`, and 0 where both are -inf.

        The hardware's `2**x` is enough for f32: its error grows with the distance from the peak,
        and a term's share of the sum shrinks much faster.
        """
        lowest = b.const(float(np.finfo(self.dtype).min), self.dtype)
        gap = b.let("subtract", x, b.let("maximum", peak, lowest))
        is_fast = self.dtype == F32 and b.target.has.fast_exp
        if self.scale == 1:
            return b.let("flushing_exp" if is_fast else "exp", gap)
        unit = b.const(self.scale * math.log2(math.e), self.dtype, size=True)
        return b.let("flushing_exp2" if is_fast else "exp2", b.let("multiply", gap, unit))


class RunningState:
    """States in a thread's registers, one per slot, into which it merges as it goes."""

    def __init__(self, b: Builder, accumulator: Accumulator, first: State, slots: int = 1) -> None:
        self.b, self.accumulator, self.identity = b, accumulator, first
        self.registers = [Registers(value.dtype, value.lanes, slots) for value in first]
        with b.loop("step", slots, unrolled=True) as slot:
            self.set(first, slot)

    def get(self, slot: Index = ZERO) -> State:
        return tuple(self.b.get(registers, slot) for registers in self.registers)

    def set(self, state: State, slot: Index = ZERO) -> None:
        for registers, value in zip(self.registers, state, strict=True):
            self.b.set(registers, value, slot)

    def add(self, state: State, valid: Mask, slot: Index = ZERO, in_order: bool = False) -> None:
        """Merge a state in. An idle thread merges the identity instead."""
        b, condition = self.b, self.b.mask(valid)
        pairs = zip(state, self.identity, strict=True)
        state = tuple(b.select(condition, x, none) for x, none in pairs)
        merge = self.accumulator.append if in_order else self.accumulator.merge
        self.set(merge(b, self.get(slot), state), slot)

    def multiply_add(self, x: Value, y: Value, valid: Mask) -> None:
        b, (total,) = self.b, self.get()
        self.set((b.select(b.mask(valid), b.let("fma", x, y, total), total),))
