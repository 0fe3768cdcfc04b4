"""The order of the work: a block's tiles of rows, and each tile's steps along the columns."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from refuse import index as ix, sizes as sz
from refuse.dtypes import I32, I64, U64
from refuse.index import ZERO, Index, Var
from refuse.kernel.builder import SCALAR, Builder
from refuse.kernel.statements import Value
from refuse.sched.chain.masks import LARGEST_LIMIT, reckon
from refuse.sched.chain.problem import ChainConfig
from refuse.sched.common.evaluate import Evaluator
from refuse.sched.matmul.problem import guarded
from refuse.sched.matmul.wgmma import persistent


class Step(NamedTuple):
    number: Index  # among those that its tile visits
    column: Index  # its first
    is_masked: bool  # whether some of its elements may be masked, or past the end
    is_first: bool = False  # if that is known


@contextmanager
def tiles(b: Builder, config: ChainConfig, stride: int | None = None) -> Iterator["Tile"]:
    """This block's tiles. With a `stride` it is persistent."""
    (batches, down, splits), count = config.tiles, math.prod(config.tiles)
    run = 2 if config.is_paired else 1
    own = persistent(b, config.blocks, stride) if stride else nullcontext(b.let("block", dtype=I32))
    with own as unit, b.loop("half", run) as half:
        number = b.bind("unit", config.blocks, unit) * run + half
        with b.when(ix.below(number, count)):
            number = b.bind("tile", count, b.index(number))
            if config.chain.sharing_batches > 1:  # neighbours then read the same left operands
                y, z, split = ix.unflatten(number, (down, batches, splits))
            else:
                z, y, split = ix.unflatten(number, (batches, down, splits))
            if config.is_paired:  # the last, the first, the last but one, and so on
                y = _either(b, z, y, down - 1 - y, down)  # an odd one out meets the next batch's
                y = _either(b, y, down - 1 - y // 2, y // 2, down)
            yield Tile(b, config, z * config.tiling.pack, y, split)


def _either(b: Builder, number: Index, if_even: Index, if_odd: Index, extent: int) -> Index:
    choices = (b.cast(b.index(x), I32) for x in (if_even, if_odd))
    return b.bind("down", extent, b.select(b.mask(ix.is_zero(number % 2)), *choices))


class Tile:
    """Some rows. Its steps go round from the end of those that need no mask, which so come last."""

    def __init__(self, b: Builder, config: ChainConfig, z: Index, y: Index, split: Index) -> None:
        self.b, self.config, self.z, self.split = b, config, z, split
        self.m, reach, steps = y * config.tiling.rows, config.reach, config.steps
        self.zero, self.one, end = b.const(0, I32), b.const(1, I32), b.const(steps, I32, size=True)

        def clipped(x: Value, low: Value, high: Value) -> Value:
            low, high = b.cast(low, x.dtype), b.cast(high, x.dtype)
            return b.cast(b.let("minimum", b.let("maximum", x, low), high), I32)

        limits, are_small = self._limits()

        def as_step(index: Index) -> Value:
            own = index.substitute({reach.down: y, config.chain.frame.z: z, **limits})
            return clipped(b.index(own), self.zero, end)

        low, high, start, stop = (reckon(x, as_step, b.let) for x in reach.visited + reach.whole)
        low, start, stop = (b.select(are_small, x, self.zero) for x in (low, start, stop))
        high = b.select(are_small, high, end)
        if config.masks.keeping:  # a row that is all masked still takes one step
            low = b.let("minimum", low, b.let("subtract", end, self.one))
            high = b.let("maximum", high, b.let("add", low, self.one))
        self.may_be_empty = config.splits > 1 and (bool(config.masks.keeping) or sz.varies(steps))
        if config.splits > 1:
            low, high = self._part(low, high, end)
        start = clipped(start, low, high)
        self.high, self.turn = high, clipped(stop, start, high)
        self.count = b.let("subtract", high, low)
        self.masked = b.let("subtract", self.count, b.let("subtract", self.turn, start))

    def _limits(self) -> tuple[dict[Var, Index], Value | None]:
        """The values of the masks' limits, and whether those are small enough to go by."""
        b, chain, values, are_small = self.b, self.config.chain, {}, None
        evaluator = Evaluator(b, chain.view, chain.space, guarded(SCALAR, {chain.frame.z: self.z}))
        for element, var in self.config.masks.limits.items():
            limit = b.cast(evaluator.evaluate(element), I64)
            raised = b.let("add", limit, b.const(LARGEST_LIMIT, I64))
            is_small = b.let("less", b.cast(raised, U64), b.const(var.extent, U64))
            value = b.select(is_small, b.cast(raised, I32), self.zero)
            values[var], are_small = b.bind("limit", var.extent, value), b.both(are_small, is_small)
        return values, are_small

    def _part(self, low: Value, high: Value, end: Value) -> tuple[Value, Value]:
        """This block's share of the steps. If it has none, it takes one past the end."""
        b, parts = self.b, self.b.const(self.config.splits, I32, size=True)
        count, own = b.let("subtract", high, low), b.cast(b.index(self.split), I32)
        each = b.let("quotient", count, parts)
        extra = b.let("subtract", count, b.let("multiply", each, parts))
        low, high = (
            b.let("add", low, b.let("add", b.let("multiply", each, k), b.let("minimum", k, extra)))
            for k in (own, b.let("add", own, self.one))
        )
        if not self.may_be_empty:
            return low, high
        is_empty = b.let("equal", low, high)
        return b.select(is_empty, end, low), b.select(is_empty, b.let("add", end, self.one), high)

    def column(self, number: Index) -> Index:
        b, config = self.b, self.config
        if config.holds_rows:
            return ZERO
        ahead = b.let("add", self.turn, b.cast(b.index(number), I32))
        wrapped = b.let("subtract", ahead, self.count)
        step = b.select(b.let("less", ahead, self.high), ahead, wrapped)
        extent = config.steps + 1 if self.may_be_empty else config.steps  # see `_part`
        return b.bind("step", extent, step) * config.tiling.cols

    def every_step(self) -> Iterator[Step]:
        """One loop, for work that masks make no difference to."""
        yield from self._run(self.zero, self.count, True)

    def steps(self, peels_first: bool = False) -> Iterator[Step]:
        """A loop for the masked steps and one for the others, so that only some pay for masks."""
        most = None if self.may_be_empty else self.config.reach.most_masked
        start, middle = self.zero, self.masked
        if peels_first:
            yield Step(ZERO, self.column(ZERO), most != 0, True)
            start, middle = self.one, self.b.let("maximum", middle, self.one)
        if self.config.masks_every_step:
            yield from self._run(start, self.count, True)
            return
        if most is None or most > (1 if peels_first else 0):
            yield from self._run(start, middle, True)
        yield from self._run(middle, self.count, False)

    def _run(self, start: Value, stop: Value, is_masked: bool) -> Iterator[Step]:
        if self.config.holds_rows:
            yield Step(ZERO, ZERO, True, True)
            return
        with self.b.loop_between("number", start, stop, self.config.steps) as number:
            yield Step(number, self.column(number), is_masked)
