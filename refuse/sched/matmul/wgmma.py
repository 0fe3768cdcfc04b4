"""The main loop for sm_90a: TMA feeds whole warpgroups, which run `wgmma`.

The kernel is persistent: one block stays on each SM and takes tile after tile. It uses warp
specialisation: its last warpgroup only fetches operands, so the next tile's first steps arrive
during this tile's epilogue. Two blocks in a cluster take tiles one above the other, and each
fetches half of the right operand for both.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from refuse import index as ix, sizes as sz
from refuse.dtypes import I32, I64
from refuse.index import Index
from refuse.kernel import statements as st, tensor
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value
from refuse.kernel.tensor import ROW_BYTES, WARPGROUP, Ring
from refuse.sched.matmul.epilogue import Epilogue, WarpTile
from refuse.sched.matmul.problem import Corner, MatmulConfig, Operand, Place, Problem, Tile
from refuse.sched.matmul.stores import EpilogueStores
from refuse.sched.matmul.sums import Sums, quads
from refuse.sched.matmul.tma import Feed, Stack, stack_bytes
from refuse.sched.reduction.accumulators import working_type

BARRIER_BYTES = 16  # for each stage
# By the number of consumer warpgroups: the registers of a producer's thread, and of a consumer's.
REGISTERS = {1: (0, 232), 2: (40, 232), 3: (32, 160), 4: (32, 112)}


def stage_bytes(problem: Problem, tile: Tile, depth: int) -> int:
    rights = sum(stack_bytes(operand, tile.cols, depth) for operand in problem.rights)
    return sum(_rows(left, tile) for left in problem.lefts) * ROW_BYTES + rights + BARRIER_BYTES


def _rows(left: Operand, tile: Tile) -> int:
    """TMA is slow to fill in rows that do not exist. Whatever follows in the stage will do."""
    rows = max(ix.ceil_div(sz.most(left.side.extent), 8) * 8, tile.rows - tile.cols)
    is_one_run = left.along_k and left.access.address.stride(left.side)
    return min(rows, tile.rows) if is_one_run else tile.rows


def build_wgmma(config: MatmulConfig, epilogue: Epilogue) -> Builder:
    problem, tile, depth, groups = config.problem, config.tile, config.depth, config.tile.rows // 64
    cluster = tile.cluster
    slots = tile.blocks * problem.view.target.processors // cluster
    # Only a whole warpgroup can hand its registers on. Two blocks have none to lend it.
    fetching, registers = (WARPGROUP, REGISTERS[groups][1]) if tile.blocks == 1 else (32, 96)
    count = config.blocks // cluster
    grid = min(sz.most(count), slots) * cluster  # a block that gets no tile just leaves
    b = problem.view.builder(grid, groups * WARPGROUP + fetching, config.min_blocks_per_sm)
    b.kernel.cluster = cluster
    stores = EpilogueStores(b, problem.frame, config.stores, tile.rows)
    stacks = [Stack(b, [left], _rows(left, tile), depth) for left in problem.lefts]
    feed = Feed(b, [*stacks, Stack(b, problem.rights, tile.cols, depth, cluster)], config.stages)

    @contextmanager
    def tiles() -> Iterator[Corner]:
        with persistent(b, count, slots) as number:
            corner = problem.locate(b, number, tile.rows * cluster, tile.cols, config.split_k)
            yield corner._replace(m=corner.m + b.block % cluster * tile.rows)

    is_crowded = tile.blocks == 1 and tile.cols * len(problem.products) > 64
    with producer(b, [feed.ring], is_crowded), tiles() as corner:
        fetch_slices(feed, config.steps, lambda step: config.places(corner, step))
    with consumers(b, is_crowded), tiles() as corner:
        share, parts = quads(b, b.thread // 32 * 16, 16), len(problem.rights)
        sum_type = working_type(problem.sum_type)
        sums = [Sums.of(b, share, sum_type, tile.cols * parts) for _ in stacks]
        by_product = [each.part(j, parts) for each in sums for j in range(parts)]
        warp_tile = WarpTile(epilogue, corner, by_product)
        warp_tile.prefetch()
        multiply_slices(feed, config.steps, sums)
        warp_tile.load_ahead(registers)  # while the last step is being multiplied
        b.emit(tensor.AwaitProducts(0, tuple(each.registers for each in sums)))
        feed.release()
        warp_tile.run_epilogue(stores)
    return b


@contextmanager
def producer(b: Builder, rings: Sequence[Ring], lends_registers: bool) -> Iterator[None]:
    stages = sum(ring.stages for ring in rings)
    barriers = b.shared("barriers", I64, stages * BARRIER_BYTES // I64.itemsize)
    few, _ = REGISTERS[tensor.consumers(b.kernel.block) // WARPGROUP]
    with b.scope(branch=True) as body:
        yield
    b.emit(tensor.Producer(tuple(rings), barriers, few if lends_registers else 0, body))


@contextmanager
def consumers(b: Builder, borrows_registers: bool) -> Iterator[None]:
    threads = tensor.consumers(b.kernel.block)
    few, many = REGISTERS[threads // WARPGROUP]
    with b.scope(branch=True) as body:
        b.thread = b.bind("thread", threads, b.index(b.thread))
        yield
    b.emit(tensor.Consumers(many if few and borrows_registers else 0, body))


@contextmanager
def persistent(b: Builder, count: int, stride: int) -> Iterator[Value]:
    """The numbers below `count` that are this block's, or its cluster's."""
    own = b.block // b.kernel.cluster
    turns = b.cast(b.index((count + (stride - 1) - own) // stride), I32)
    with b.scope(branch=True) as body:  # what is hoisted out of it would hold registers throughout
        turn = b.fresh(I32)
        first = b.let("multiply", turn, b.const(stride, I32, size=True))
        yield b.let("add", first, b.index(own))
    b.emit(st.For(turn, turns, body, False))


def fetch_slices(feed: Feed, steps: int, places: Callable[[Index], Sequence[Place]]) -> None:
    with feed.b.loop("slice", steps) as step:
        feed.fill(places(step))


def multiply_slices(feed: Feed, steps: int, sums: Sequence[Sums]) -> None:
    """Each stack but the last, times the last. One stage is left to await, and then to release."""
    b, (*lefts, right) = feed.b, feed.matrices
    for each in sums:
        each.clear()
    with b.loop("slice", steps) as step:
        feed.acquire()
        for each, left in zip(sums, lefts, strict=True):
            b.emit(tensor.Wgmma(each.registers, left, right, feed.depth_bytes, feed.dtype, True))
        if sz.most(steps) > 1:
            b.emit(tensor.AwaitProducts(len(sums)))
            with b.when(ix.require((), step - 1)):
                feed.release(age=1)
