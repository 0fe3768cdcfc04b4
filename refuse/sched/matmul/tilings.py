"""The tiles that `wgmma` can take, and a model of their time."""

from dataclasses import dataclass, replace
from functools import partial

from refuse import ir, sizes as sz
from refuse.concurrency import cached_property
from refuse.index import ceil_div
from refuse.kernel.tensor import ROW_BYTES
from refuse.ops import OPS, Trait
from refuse.sched.common.choose import even_parts
from refuse.sched.matmul.problem import Extents, Problem, Tile
from refuse.sched.matmul.tma import stack_bytes

FUNCTION_INSTRUCTIONS = 12  # of a transcendental op, as an epilogue approximates it
SHARED_PACE = 0.85  # of two blocks on an SM, whose pipelines are short
UNEVEN_PACE = 0.94  # of a tile whose last columns are stored straight from registers
PAIRING_CYCLES = 1000  # for two blocks to start together, and to end so


@dataclass(frozen=True)
class Tilings:
    problem: Problem
    hint: Extents
    depth: int  # of a step, in elements

    @property
    def steps(self) -> int:
        return ceil_div(self.hint.k, self.depth)

    def possible(self) -> list[Tile]:
        problem, products = self.problem, len(self.problem.products)
        widths = [n for n in (256, 192, 128, 64) if n * products <= 256]
        tiles = [Tile(rows, cols, ROW_BYTES) for rows in (128, 64) for cols in widths]
        if not any(map(sz.varies, problem.extents)):
            tiles += [Tile(128, cols, ROW_BYTES) for cols in self._uneven_widths()]
            tiles += [replace(x, cluster=2) for x in tiles if self._may_pair(x)]
        if len(problem.pattern.stores) == 1:  # half an SM has no room to stage a second result
            tiles.append(Tile(128, 128 // products, ROW_BYTES, blocks=2))
        return tiles

    def _may_pair(self, tile: Tile) -> bool:
        return self.problem.view.target.max_cluster > 1 and self.hint.m > tile.rows

    def _uneven_widths(self) -> list[int]:
        """They may share the tiles out more evenly, if a box can start at any column."""
        problem = self.problem
        accesses = [*(operand.access for operand in problem.rights), *problem.pattern.stores]
        if len(problem.products) > 1 or not all(x.address.stride(problem.n) for x in accesses):
            return []
        return [cols for cols in range(80, 256, 16) if cols % 64]

    def is_promising(self, tile: Tile) -> bool:
        has_rows = tile.rows < 2 * max(self.hint.m, 64)
        is_heavy = self.instructions >= FUNCTION_INSTRUCTIONS
        straddles = any(operand.lines > 1 for operand in self.problem.rights)
        if tile.cols % 64 and not all(operand.along_k for operand in self.problem.rights):
            return False  # the rows of its boxes would start within cache lines
        return has_rows and (tile.blocks == 1 or is_heavy) and (tile.cluster == 1 or straddles)

    def best_splits(self, tile: Tile) -> int:
        sms = self.problem.view.target.processors
        filling = (waves * sms // tile.count(self.hint) for waves in (1, 2, 3))
        options = sorted({1, *(even_parts(self.steps, n) for n in filling)})
        return min(options, key=partial(self.cycles, tile))

    @cached_property
    def instructions(self) -> int:
        """About how many the epilogue takes for each element."""
        nodes = {node for stage in self.problem.space.stages for node in stage.inlined}
        ops = [OPS[x.op] for x in nodes if isinstance(x, ir.Pointwise) and x.op != "cast"]
        return sum(FUNCTION_INSTRUCTIONS if Trait.TRANSCENDENTAL in op.traits else 1 for op in ops)

    @cached_property
    def result_bytes(self) -> int:
        return max([2, *(x.buffer.dtype.itemsize for x in self.problem.pattern.stores)])

    def cycles(self, tile: Tile, splits: int) -> float:
        problem, steps, (z, m, n, _) = self.problem, self.steps, self.hint
        target, products = problem.view.target, len(problem.products)
        sms, rate, count = target.processors, target.rates, tile.count(self.hint) * splits
        multiplying = tile.rows * tile.cols * products * 64 / rate.products
        loaded = sum(stack_bytes(x, tile.cols, self.depth) * x.lines for x in problem.rights)
        loaded //= tile.cluster
        loaded += tile.rows * ROW_BYTES * sum(x.lines for x in problem.lefts)
        # Memory serves an SM more slowly, which matters for whatever only one tile reads.
        rows, cols = min(tile.rows, m), min(tile.cols, n)
        read_once = problem.sides(rows if cols == n else 0, cols if rows == m else 0) * ROW_BYTES
        from_memory = min(rate.from_idle_memory, rate.from_memory * sms / min(sms, count))
        step = max(multiplying, loaded / rate.from_cache, read_once / from_memory)
        loop = ceil_div(steps, splits) * step / (UNEVEN_PACE if tile.cols % 64 else 1)
        waves, elements = ceil_div(count, sms), rows * tile.cols
        start = PAIRING_CYCLES if tile.cluster > 1 else 0
        if splits > 1:
            sums = 4 * elements * products
            finishing = rate.launch_cycles * sms + sums * count / (sms * 8)
            operands = z * problem.sides(m, n) * steps * ROW_BYTES
            loops = max(waves * loop * tile.blocks, operands / (sms * rate.from_memory))
            storing = waves * (sums / rate.stored_by_threads + rate.tile_cycles)
            return start + loops + storing + finishing
        each = self.result_bytes / rate.stored_by_tma + self.instructions / rate.instructions
        unstaged = rows * (tile.cols % 64) * self.result_bytes / rate.stored_by_threads
        epilogue = elements * each + unstaged + rate.tile_cycles
        if tile.blocks == 1:
            return start + waves * (loop + epilogue)
        return waves * max(loop, epilogue) / SHARED_PACE + min(loop, epilogue)
