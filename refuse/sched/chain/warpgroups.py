"""How a chain multiplies on sm_90a, where products run while their warpgroup does other work.

The warpgroups take turns at the tensor cores, so that one reduces while another multiplies. With
`overlaps`, each also starts the fold of one step together with the making of the next.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from refuse import sizes as sz
from refuse.index import ZERO
from refuse.kernel import statements as st, tensor
from refuse.kernel.tensor import WARPGROUP
from refuse.sched.chain.loop import MainLoop
from refuse.sched.chain.problem import Chain, ChainConfig, Product, Tiling
from refuse.sched.chain.sweep import Sweep
from refuse.sched.chain.walk import Step, Tile, tiles
from refuse.sched.matmul import wgmma
from refuse.sched.matmul.problem import Operand, Place
from refuse.sched.matmul.stores import EpilogueStores
from refuse.sched.matmul.sums import WORKING_REGISTERS, Sums, quads
from refuse.sched.matmul.tma import Feed, Stack, operand_axes, stack_bytes

SWIZZLED_ROWS = 8  # the least that a box may have


def spare_registers(chain: Chain, tiling: Tiling) -> int:
    """Of a consumer's thread. A fold's weights take the scores' place, unless it overlaps."""
    columns = tiling.cols * tiling.pack * len(chain.makers) + chain.fold_width(8) * len(chain.folds)
    apart = len(chain.folds) if tiling.overlaps else max(len(chain.folds) - len(chain.makers), 0)
    weights = tiling.cols // 4 * apart
    return wgmma.REGISTERS[tiling.rows // 64][1] - WORKING_REGISTERS - columns // 2 - weights


def borrowed_slices(chain: Chain, tiling: Tiling) -> dict[Product, Product]:
    """Each fold whose right operand a maker's ring already holds, transposed, and that maker."""
    found: dict[Product, Product] = {}
    for fold, (maker, depth) in itertools.product(chain.folds, tiling.depths):
        own, other = fold.right, maker.right
        is_alike = other.along_k and not own.along_k and sz.same(other.k.extent, own.side.extent)
        is_whole = tiling.keeps_left(maker) and depth == chain.fold_width(8)
        if is_alike and is_whole and not tiling.overlaps and maker not in found.values():
            address = other.access.address.substitute({other.k: own.side.index})
            if other.access._replace(address=address) == own.access:
                found[fold] = maker
    return found


def fed_vectors(chain: Chain, tiling: Tiling) -> list[Operand]:
    """TMA brings a value for each column, if there are no registers to load those ahead into."""
    vectors = [x for x in chain.column_loads if operand_axes(x)]
    registers = sum(tiling.cols * max(2, x.stored.itemsize) // 16 for x in vectors)
    return vectors if chain.folds and registers > spare_registers(chain, tiling) else []


def ring_bytes(chain: Chain, tiling: Tiling) -> int:
    total, barriers = 0, 2 * (tiling.stages + tiling.left_stages) * wgmma.BARRIER_BYTES
    for maker, depth in tiling.depths:
        stays = tiling.keeps_left(maker)
        left = stack_bytes(maker.operands[0], tiling.rows, depth)
        total += left * (tiling.left_stages if stays else tiling.stages) + barriers
        total += stack_bytes(maker.right, tiling.cols, depth) * tiling.pack * tiling.stages
    for operand in tiling.fed:
        total += stack_bytes(operand, tiling.rows, tiling.cols) * tiling.stages + barriers
    for operand in fed_vectors(chain, tiling):
        total += stack_bytes(operand, SWIZZLED_ROWS, tiling.cols) * tiling.stages + barriers
    for fold in set(chain.folds) - set(borrowed_slices(chain, tiling)):
        total += stack_bytes(fold.right, chain.fold_width(8), tiling.cols) * tiling.stages
    return total


class WarpgroupLoop(MainLoop):
    def __init__(self, config: ChainConfig) -> None:
        self.config, self.chain, tiling = config, config.chain, config.tiling
        chain, rows, cols, stages = config.chain, tiling.rows, tiling.cols, tiling.stages
        self.slots = chain.view.target.processors
        grid = min(sz.most(config.blocks), self.slots)
        self.b = b = chain.view.builder(grid, (rows // 64 + 1) * WARPGROUP, 1)
        frames = zip((chain.frame, chain.folded), config.stores, strict=True)
        self.stores = [EpilogueStores(b, frame, staged, rows) for frame, staged in frames]
        self.lefts: dict[Product, Feed] = {}  # that stay for a whole tile
        self.feeds: dict[Product, Feed] = {}
        for maker, depth in tiling.depths:
            stacks = [Stack(b, maker.operands[:1], rows, depth)]
            if config.tiling.keeps_left(maker):
                self.lefts[maker] = Feed(b, [stacks.pop()], tiling.left_stages)
            stacks.append(Stack(b, [maker.right] * tiling.pack, cols, depth))
            self.feeds[maker] = Feed(b, stacks, stages)
        self.borrowed = borrowed_slices(chain, tiling)
        for fold in (x for x in chain.folds if x not in self.borrowed):
            self.feeds[fold] = Feed(b, [Stack(b, [fold.right], chain.fold_width(8), cols)], stages)
        vectors = defaultdict(list)  # a ring holds one dtype
        for x in fed_vectors(chain, tiling):
            vectors[x.stored].append(Stack(b, [x], SWIZZLED_ROWS, cols, exact=True))
        groups = [*([Stack(b, [x], rows, cols, exact=True)] for x in tiling.fed), *vectors.values()]
        self.extras = [Feed(b, stacks, stages) for stacks in groups]
        self.fed = {
            stack.operands[0].access: partial(feed.read, number)
            for feed in self.extras
            for number, stack in enumerate(feed.stacks)
        }
        self.has_slices = len(self.lefts) < len(chain.makers)
        rings = [x.ring for x in (*self.lefts.values(), *self.feeds.values(), *self.extras)]
        with wgmma.producer(b, rings, True), tiles(b, config, self.slots) as tile:
            self._produce(tile)

    def _produce(self, tile: Tile) -> None:
        config = self.config
        for feed in self.lefts.values():
            feed.fill([Place(tile.z, tile.m, ZERO)])
        for passes in config.rounds:
            for step in tile.every_step():
                # Consumers wait for the whole operands first, and take slices as they come.
                for maker in sorted(self.chain.makers, key=lambda x: x not in self.lefts):
                    places = config.tiling.places(maker, tile.z, tile.m, step.column)
                    if maker in self.lefts:
                        self.feeds[maker].fill(places(ZERO)[1:])
                    else:
                        wgmma.fetch_slices(self.feeds[maker], config.tiling.slices(maker), places)
                for feed in self.extras:
                    tops = [tile.m if stack.has_rows else ZERO for stack in feed.stacks]
                    feed.fill([Place(tile.z, top, step.column) for top in tops])
                for fold in (x for x in self.chain.folds_of(passes) if x in self.feeds):
                    self.feeds[fold].fill([Place(tile.z, ZERO, step.column)])

    @contextmanager
    def tiles(self) -> Iterator[Tile]:
        b, chain, tiling = self.b, self.chain, self.config.tiling
        with wgmma.consumers(b, True), tiles(b, self.config, self.slots) as tile:
            share, cols = quads(b, b.thread // 32 * 16, 16), tiling.cols * tiling.pack
            self.scores = {x.node: Sums.of(b, share, x.sum_type, cols) for x in chain.makers}
            width = chain.fold_width(8)
            self.folded = {x.node: Sums.of(b, share, x.sum_type, width) for x in chain.folds}
            self.weights = {x: Sums.of(b, share, x.stored, cols) for x in chain.folds}
            for feed in self.lefts.values():
                feed.acquire()
            self.rounds_left = len(self.config.rounds)
            yield tile

    @contextmanager
    def round(self, tile: Tile, folds: Sequence[Product]) -> Iterator[None]:
        """Without overlap, a turn lasts from one step's fold to the next one's making."""
        config = self.config
        self.behind = folds if config.tiling.overlaps else ()  # the folds that lag by a step
        self.folds_at_once = bool(folds) and not self.behind and not config.holds_rows
        self.lending = {self.borrowed[fold] for fold in folds if fold in self.borrowed}
        is_quick = not (self.has_slices or config.holds_rows)
        self.turns_to_make = config.takes_turns and is_quick
        self.turns_to_reduce = config.takes_turns and not (is_quick or self.chain.folds)
        self.holds_turn = self.turns_to_make and bool(folds) and not self.behind
        self._turn(self.holds_turn, take=True)
        yield
        self._turn(self.holds_turn, take=False)
        self.rounds_left -= 1
        if self.rounds_left == 0:
            for feed in self.lefts.values():
                feed.release()
        if self.behind:
            self._start_folds(self.behind, self.turns_to_make)
            self._turn(self.turns_to_make, take=False)
            self._await_folds(self.behind, fenced=True)

    @contextmanager
    def make(self, step: Step, sweep: Sweep | None) -> Iterator[None]:
        b, config, behind = self.b, self.config, () if step.is_first else self.behind
        for maker in self.lefts:
            self.feeds[maker].acquire()
        self._turn(self.turns_to_make and not self.holds_turn, take=True)
        for maker in self.chain.makers:
            feed, sums = self.feeds[maker], self.scores[maker.node]
            if maker in self.lefts:
                operands = self.lefts[maker].matrices[0], feed.matrices[0]
                b.emit(tensor.Wgmma(sums.registers, *operands, feed.depth_bytes, feed.dtype, False))
            else:
                wgmma.multiply_slices(feed, config.tiling.slices(maker), [sums])
        self._start_folds(behind, takes_turn=False)
        self._turn(self.turns_to_make, take=False)
        if sweep:
            sweep.load_ahead(step, spare_registers(self.chain, config.tiling))
        scores = tuple(x.registers for x in self.scores.values())
        b.emit(tensor.AwaitProducts(len(behind), scores, not sweep or sweep.narrows_at_once))
        for maker in (x for x in self.chain.makers if x not in self.lending):
            self.feeds[maker].release()
        for feed in self.extras:
            feed.acquire()
        self._turn(self.turns_to_reduce, take=True)
        yield
        if not self.folds_at_once:
            self._release_extras()
        self._turn(self.turns_to_reduce, take=False)

    def fold(self, step: Step, sweep: Sweep, folds: Sequence[Product]) -> None:
        if self.behind and not step.is_first:
            self._await_folds(folds, fenced=False)
        for fold in folds:
            made = sweep.weights[fold.node]
            with made.slots() as slot:
                for row in range(2):
                    self.weights[fold].set(slot, row, made.get(slot, row))
        sweep.rescale(step)
        if folds and not self.behind:
            self._start_folds(folds, self.holds_turn)
            if self.folds_at_once:  # any sooner, and all their values would wait in registers
                self._release_extras()
            self._await_folds(folds, fenced=self.config.holds_rows)

    def _release_extras(self) -> None:
        for feed in self.extras:
            self.b.emit(st.Barrier("warp"))
            feed.release()

    def _start_folds(self, folds: Sequence[Product], takes_turn: bool) -> None:
        for fold in (x for x in folds if x in self.feeds):
            self.feeds[fold].acquire()
        self._turn(takes_turn, take=True)  # only now, or ptxas would move it before the reductions
        for fold in folds:
            feed, sums = self._feed_of(fold), self.folded[fold.node].registers
            matrix = replace(feed.matrices[0], along_k=fold.right.along_k)
            depth_bytes = self.config.tiling.cols * feed.dtype.itemsize
            weights = self.weights[fold].registers
            self.b.emit(tensor.Wgmma(sums, weights, matrix, depth_bytes, feed.dtype, True))

    def _feed_of(self, fold: Product) -> Feed:
        return self.feeds[self.borrowed.get(fold, fold)]

    def _await_folds(self, folds: Sequence[Product], fenced: bool) -> None:
        sums = tuple(self.folded[x.node].registers for x in folds)
        self.b.emit(tensor.AwaitProducts(0, sums, fenced))
        for fold in folds:
            self._feed_of(fold).release()

    def _turn(self, applies: bool, take: bool) -> None:
        if applies:
            self.b.emit(tensor.Turn(take))
