"""Choosing a reduction's strategy: which way its warps point, and where a row stays.

From short rows to long, a row is persistent in the registers of part of a warp, a warp or a block;
persistent in the shared memory of a block or a cluster; or streamed from global memory in each
pass, by one block, by a cluster, or split over the grid and several launches.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from refuse import index as ix, sizes as sz
from refuse.fusion.placement import IterationSpace, Role
from refuse.index import ZERO, ceil_div, ceil_power, floor_power, powers
from refuse.kernel import Target
from refuse.kernel.target import LINE, SECTOR
from refuse.phrases import counted
from refuse.sched import buckets
from refuse.sched.common import choose
from refuse.sched.common.accesses import AccessPattern, in_memory_order
from refuse.sched.common.choose import Vectors, decide_occupancy, decide_vectors
from refuse.sched.common.layout import Layout
from refuse.sched.common.memory import Access
from refuse.sched.decisions import PLAIN, Chooser
from refuse.sched.reduction import pairs
from refuse.sched.reduction.build import ReductionConfig
from refuse.sched.reduction.final import choose_final, choose_merge
from refuse.sched.reduction.layouts import busy_rows, fitted_to, steps_of, with_threads
from refuse.sched.reduction.passes import Pass, sort_into_passes
from refuse.sched.view import SegmentView

MOST_SUMS = 8  # per thread: more leave too few registers for loads in flight
MOST_PACKED = 4  # arrays that pass through shared memory
BLOCKS_PER_SM = 8  # enough blocks for the fast SMs to make up for the slow ones
CPU_LINES = 8  # that a core reads side by side, where rows are too wide to read whole
LEAST_TURNED = 128  # elements each way: a smaller array is not worth a second kernel
MOST_MERGED = 8  # parts that a thread reads in less time than a launch takes


def choose_reduction(view: SegmentView, chooser: Chooser) -> ReductionConfig:
    (space,) = view.spaces
    strategy = _Strategy(view, chooser, space)
    ordered = in_memory_order(space, strategy.pattern.largest, space.row, space.col)
    if ordered is not space:
        strategy = _Strategy(view, chooser, ordered)
    if turned := strategy.turned_for_a_cpu():
        strategy = _Strategy(view, chooser, turned)
    return strategy.choose()


class _Strategy:
    """The decisions for one iteration space. Its layouts are for size hints, until the last."""

    def __init__(self, view: SegmentView, chooser: Chooser, space: IterationSpace) -> None:
        self.view, self.chooser, self.space = view, chooser, space
        self.target, self.decide = view.target, chooser.decide
        self.passes = sort_into_passes(view, space, online=False)
        self.has_columns = any(work.columns for work in self.passes)
        self.merges_once = False
        terms = [each.term for work in self.passes for each in work.rows + work.columns]
        writes = [m for work in self.passes for m in work.writes if m.col == space.col]
        self.pattern = AccessPattern.of(view, space, writes, terms)
        self.sums = sum(len(work.rows) for work in self.passes)
        are_pairs = pairs.is_all_pairs(space, self.pattern, self.passes)
        self.is_all_pairs = are_pairs and not chooser.asked(PLAIN)

    def choose(self) -> ReductionConfig:
        chooser, space, target = self.chooser, self.space, self.target
        layout, packed = self.orient()
        config = ReductionConfig(space, layout, tuple(self.passes), "global", packed=packed)
        config, registers = (self.on_cpu(config), 0) if target.has.serial else self.on_gpu(config)
        layout = fitted_to(chooser, config.layout, space)
        blocks = decide_occupancy(chooser, target, layout.block, registers)
        config = replace(config, layout=layout, min_blocks_per_sm=blocks, decisions=chooser.take())

        if self.merges_once:
            merging = replace(space, members={})
            config = replace(config, merge=choose_merge(target, chooser, merging, layout.splits))
        if layout.splits == 1:
            role, results, parts = Role.COLUMN, space.col, layout.groups * layout.thread_rows
        else:
            role, results, parts = Role.ROW, space.row, layout.splits
        late = {node: member for node, member in space.members.items() if member.role is role}
        last_pass_merges = layout.splits > 1 and bool(config.passes[-1])
        if not late or last_pass_merges:
            return config
        final = choose_final(target, chooser, replace(space, members=late), results.index, parts)
        return replace(config, final=final)

    # The direction

    def turned_for_a_cpu(self) -> IterationSpace | None:
        """A core cannot prefetch down a column, so it reads rows and keeps a sum per column."""
        space, main = self.space, self.pattern.largest
        row, col = space.row, space.col
        if not self.target.has.serial or any(self.passes[1:]) or self.is_all_pairs:
            return None
        is_outer = main is not None and main.address.has_stride(row, 1)
        is_plain = all(m.col == col and m.role is not Role.COLUMN for m in space.members.values())
        if not (is_outer and is_plain and col.extent >= LEAST_TURNED):
            return None
        if not LEAST_TURNED <= row.extent <= self.target.column_results:
            return None
        self.decide("direction", "by rows", "the sums of all columns fit in the cache")
        turned = space.substitute({}, col, row)
        for node, member in turned.members.items():
            if member.role is Role.ROW:
                turned.members[node] = replace(member, role=Role.COLUMN)
        return turned

    def orient(self) -> tuple[Layout, tuple[Access, ...]]:
        """A layout with the fewest rows of threads that coalesce, and the accesses to pack."""
        row, col, target, pattern = self.space.row, self.space.col, self.target, self.pattern
        main = pattern.largest
        along_row, along_col = steps_of(main, self.space)
        if not along_row and along_col > 1:  # it is the same for neighbouring rows: ask the others
            along_row = max(steps_of(access, self.space)[0] for access in pattern.major)
        size = main.buffer.dtype.itemsize if main else 4
        outer = bool(along_row) and not 0 < along_col <= along_row and not self.has_columns
        if self.is_all_pairs:
            return pairs.choose_rows(self.view, self.chooser, self.space, pattern, self.sums), ()
        var = row if outer else col
        may_differ = sz.varies(var.extent) and not target.has.serial
        is_large = may_differ and row.extent * col.extent > buckets.SMALL
        width = buckets.width_hint(col, target, self.widths(outer, is_large))
        layout = Layout(buckets.rows_hint(row, target), width)
        if sz.varies(var.extent):
            vectors = choose.dynamic_vectors(pattern, target, var, is_large, peel=not outer)
        else:
            vectors = choose.cheapest_vectors(pattern, target, var, peel=not outer)
        if outer:
            steps = f"rows are {along_row * size} B apart, columns {along_col * size:,} B"
            self.decide("direction", "across rows", f"it is an outer reduction: {steps}")
            return self.outer(layout, vectors, size), ()

        free = not (target.has.serial or self.has_columns)  # to put several rows in a block
        ragged = vectors.head is not None or vectors.lanes * size < target.vector_bytes
        flat = row.index * col.extent + col.index
        dense = [a for a in pattern.major if a.address - a.address.const == flat and not a.mask]
        short = (is_large or width == col) and sz.least(col.extent) < target.short_row
        if free and ragged and short and main in dense and len(dense) <= MOST_PACKED:
            reason = f"rows of {col.extent} are short and unaligned, but a block's rows are one run"
            if self.decide("packed", True, reason, [False]):
                width = buckets.width_hint(col, target, buckets.PACKED_WIDTHS)
                return replace(layout, col=width), tuple(dense)
        is_brief = size >= 4 and sz.most(col.extent) < 4 * target.short_row
        if free and vectors.head is not None and is_brief and self.is_busy:
            reason = "peeled ends would add much to the arithmetic of so short a row"
            vectors = vectors._replace(lanes=1, head=None, reason=reason)
        vectors = decide_vectors(self.chooser, pattern, target, col, vectors)
        layout = replace(layout, lanes=vectors.lanes, head=vectors.head)
        return (self.in_slabs(layout, main) if free and main else layout), ()

    @property
    def is_busy(self) -> bool:
        return choose.is_busy(self.view, self.space, self.pattern)

    def widths(self, outer: bool, is_large: bool) -> Sequence[int]:
        """The buckets for a width that varies."""
        if _count(self.passes) > 1:
            return buckets.FINE_WIDTHS if is_large and not outer else buckets.WIDTHS
        return buckets.COARSE_WIDTHS if outer else buckets.WIDTHS

    def outer(self, layout: Layout, vectors: Vectors, size: int) -> Layout:
        target, pattern, row = self.target, self.pattern, self.space.row
        most = MOST_SUMS // 2 if self.sums > 1 else MOST_SUMS
        if not target.has.serial and vectors.lanes > most:
            vectors = vectors._replace(lanes=most, reason="each lane keeps sums of its own")
        lanes = decide_vectors(self.chooser, pattern, target, row, vectors, peel=False).lanes
        contiguous = all(a.address.has_stride(row, 0, 1) for a in pattern.bytes)
        if target.has.serial and contiguous and layout.row.extent > target.column_results:
            lanes *= CPU_LINES
        needed = ceil_power(ceil_div(layout.row.extent, lanes))
        thread_rows = min(needed, ceil_div(LINE, lanes * size), target.warp)
        return replace(layout, lanes=lanes, outer=True, thread_rows=thread_rows)

    def in_slabs(self, layout: Layout, main: Access) -> Layout:
        """Several rows side by side in a warp, where one row alone would waste sectors."""
        row, col, target, pattern = self.space.row, self.space.col, self.target, self.pattern
        (along_row, along_col), size = steps_of(main, self.space), main.buffer.dtype.itemsize
        turned = [a for a in pattern.stores if a in pattern.major and a.address.has_stride(row, 1)]
        if turned and along_row > 1:
            buffer, most = turned[0].buffer, min(16, target.warp)
            rows = min(SECTOR // buffer.dtype.itemsize, ceil_power(layout.row.extent), most)
            reason = f"{buffer.name} is transposed, so {rows} rows share its sectors"
            self.decide("direction", "slabs", reason)
            return replace(layout, thread_rows=rows, fast=target.warp // rows)
        digits = ix.digits(main.address, col)
        run = digits[-1].extent if digits else col.extent
        is_piece = not sz.varies(run) and run < layout.col.extent and run * size < LINE
        if not (is_piece and along_row == run * along_col):
            return layout
        rows = min(ceil_power(min(ceil_div(LINE, run * size), layout.row.extent)), target.warp)
        self.decide("direction", "slabs", f"a row comes in pieces of {run * size} B")
        reason = "so many rows side by side fill a cache line"
        if rows > 2 and 1 < rows * layout.col.extent * size / target.on_chip_bytes <= 2:
            rows, reason = rows // 2, "they fill half a cache line; more would not fit on chip"
        rows = self.decide("rows per block", rows, reason, powers(2, target.warp))
        return replace(layout, thread_rows=rows, fast=max(1, run // layout.lanes))

    # The memory space

    def on_gpu(self, config: ReductionConfig) -> tuple[ReductionConfig, int]:
        """The configuration, and the registers that a thread should have."""
        target, layout, packed = self.target, config.layout, bool(config.packed)
        kept = tuple(self.pattern.streamed(self.space.col))
        persistent = replace(config, memory_space="registers", kept=kept)
        # Each element in registers is an f32; wide values, many operands or column sums take more.
        sizes = [access.buffer.dtype.itemsize for access in kept]
        words = 2 if self.has_columns else min(ceil_power(ceil_div(max(1, sum(sizes)), 4)), 4)
        held = max(1, target.register_elements // words // layout.lanes)
        held = held if packed else min(held, 4 * target.loads_in_flight)  # vectors per thread
        if self.has_columns:
            self.decide("memory space", "registers", "column sums stay there, beside the row")
            layout, registers = self.with_columns(layout, held)
            return replace(persistent, layout=layout), registers

        online = tuple(sort_into_passes(self.view, self.space, online=True))
        plain, fewest = _count(config.passes), _count(online)
        row_bytes = layout.col.extent * layout.rows_per_block * sum(sizes)
        memory_space = "global"
        if not layout.adjacent:
            memory_space = self.memory_space(config, row_bytes, held, fewest)
        if memory_space == "registers":
            weights = sum(a.address.uses(self.space.col) for a in self.pattern.loads) - len(kept)
            return replace(persistent, layout=self.in_registers(layout, packed, held, weights)), 64
        reason = f"online softmax or Welford's variance spares {plain - fewest}"
        is_online = plain > fewest and self.decide("passes", fewest, reason, [plain]) == fewest
        passes = online if is_online else config.passes
        if memory_space == "global":
            layout = self.streamed(layout, _count(passes))
            return replace(config, layout=layout, passes=passes), 128 if layout.adjacent else 64
        layout, registers = self.in_shared(layout, row_bytes)
        return replace(persistent, layout=layout, passes=passes, memory_space="shared"), registers

    def memory_space(self, config: ReductionConfig, row_bytes: int, held: int, passes: int) -> str:
        layout, packed, room = config.layout, bool(config.packed), self.target.on_chip_bytes
        capacity, vectors = self.target.max_threads // layout.thread_rows * held, layout.vectors
        fits = {
            "registers": vectors <= 2 * capacity or packed,
            "shared": 0 < row_bytes <= room and not packed,
            "global": not packed,
        }
        warp = self.target.warp
        worth_holding = capacity if _count(config.passes) > 1 else min(capacity, warp * held)
        if packed or vectors <= worth_holding:
            best = "registers"
            reason = f"a persistent block holds {capacity:,} vectors, and a row has {vectors:,}"
        elif passes == 1:
            best, reason = "global", "the row is needed only once"
        elif fits["shared"]:
            best = "shared"
            reason = f"{row_bytes:,} B are too many for registers, and within {room:,} B"
        else:
            best = "global"
            reason = f"{row_bytes:,} B do not fit on chip, and are read {passes} times"
        limit = (
            f"a row has {vectors:,} vectors in {row_bytes:,} B; a block's registers hold "
            f"{2 * capacity:,} vectors at most, and shared memory {room:,} B"
        )
        return self.decide("memory space", best, reason, filter(fits.get, fits), limit)

    def threads(self, threads: int, reason: str, least: int = 1) -> int:
        least, most = ceil_power(max(least, self.target.warp)), self.target.max_block
        limit = f"a block has a power of two of threads, here from {least} to {most}"
        return self.decide("threads", max(threads, least), reason, powers(least, most), limit)

    def in_registers(self, layout: Layout, packed: bool, held: int, weights: int) -> Layout:
        """A thread can hold `held` vectors, but half as many suit it beside several `weights`."""
        target, vectors, rows = self.target, layout.vectors, layout.thread_rows
        per_row = least = ceil_power(ceil_div(vectors, held))
        stays_busy = vectors > least and 8 * (-vectors % (2 * least)) <= vectors  # if twice as many
        stays_small = 2 * least * rows <= target.threads
        if weights > 1 and not packed and stays_busy and stays_small:
            per_row *= 2
        reason = f"each thread holds up to {counted(ceil_div(vectors, per_row), 'vector')}"
        if rows == 1 and not layout.outer and not packed:
            run = LINE // 2 if self.is_busy else LINE  # fewer threads exchange less
            per_row = max(per_row, min(floor_power(vectors), run // target.vector_bytes))
        most = min(max(1, target.threads // rows), ceil_power(vectors))
        while per_row < most and 2 * busy_rows(layout) * per_row < target.wave:
            per_row, reason = 2 * per_row, _too_few(layout)
        options = powers(least // 2, min(ceil_power(vectors), target.max_block // rows))
        limit = f"a power of two of threads share {vectors:,} vectors, {2 * held} at most each"
        per_row = self.decide("threads per row", per_row, reason, options, limit)

        # Small blocks wait least at a barrier, but a GPU starts about one block per nanosecond.
        share = ceil_div(vectors, per_row)
        block = max(target.threads * 2 // ceil_power(share), target.threads // 2)
        if packed:  # sixteen rows of any width end on a whole vector
            block = max(block, target.threads, 16 * per_row)
        block = max(min(block, target.max_threads), per_row * rows)
        block = self.threads(block, f"a block then moves {block * share:,} vectors", per_row * rows)
        layout = with_threads(target, layout, per_row, block)
        return replace(layout, unroll=ceil_div(vectors, layout.threads_per_row))

    def in_shared(self, layout: Layout, row_bytes: int) -> tuple[Layout, int]:
        target = self.target
        threads = self.threads(target.threads, "several such blocks share an SM")
        layout = with_threads(target, layout, threads // layout.thread_rows, 1)
        share = min(target.row_shared_bytes, target.on_chip_bytes // target.max_cluster)
        cluster = min(ceil_power(ceil_div(row_bytes, share)), target.max_cluster)
        reason = f"each block then keeps {ceil_div(row_bytes, cluster):,} B"
        while cluster < target.max_cluster and layout.groups * cluster < target.processors:
            if layout.vectors < 8 * layout.threads_per_row * cluster:
                break
            cluster, reason = 2 * cluster, _too_few(layout)
        room, largest = target.shared_bytes * 7 // 8, target.max_cluster
        options = powers(ceil_div(row_bytes, room), largest)
        limit = f"up to {largest} blocks share {row_bytes:,} B, and each keeps {room:,} B"
        cluster = self.decide("cluster", cluster, reason, options, limit)

        slots = ceil_div(layout.vectors, layout.threads_per_row * cluster)
        spare = max(slots // 16, 1 if slots > 8 else 0)  # may stay empty, to even out iterations
        unroll = max(n for n in range(1, _in_flight(target, layout) + 1) if -slots % n <= spare)
        beside_row = 2 * target.reserved_shared_bytes  # the driver's, and the all-reduce's scratch
        blocks = max(1, target.shared_bytes // (ceil_div(row_bytes, cluster) + beside_row))
        registers = 64 if blocks * layout.block > 768 else 80
        return replace(layout, cluster=cluster, unroll=unroll), registers

    def streamed(self, layout: Layout, passes: int) -> Layout:
        target, vectors, busy = self.target, layout.vectors, busy_rows(layout)
        arrays = len({access.buffer for access in self.pattern.streamed(self.space.col)})
        unroll = min(max(2, floor_power(_in_flight(target, layout) // max(1, arrays))), vectors)
        reason = "that many loads in flight cover the latency of memory"
        if layout.adjacent:
            most = pairs.elements_at_once(self.view, self.space) // layout.lanes
            unroll = floor_power(min(8, vectors, most))
            reason = "neighbouring columns share their vectors, and the loop's overhead"
        unroll = self.decide("unroll", unroll, reason, powers(1, min(16, vectors)))
        threads = self.threads(target.threads, "several such blocks share an SM")
        if layout.outer:
            rows = self.decide("rows per block", *self.strip(layout), powers(1, threads))
            layout = replace(layout, thread_rows=rows)
        most = max(1, threads // layout.thread_rows)
        per_row = min(most, floor_power(vectors // unroll // 2))
        if layout.outer:
            per_row = min(per_row, ceil_power(ceil_div(2 * target.wave, busy)))
        while per_row < min(most, vectors // unroll) and 2 * busy * per_row < target.wave:
            per_row *= 2
        reason = f"they share out {counted(layout.row.extent, 'row')} of {vectors:,} vectors"
        limit = f"a row has a power of two of threads, and here a block has room for {most}"
        per_row = self.decide("threads per row", per_row, reason, powers(1, most), limit)
        layout = replace(with_threads(target, layout, per_row, threads), unroll=unroll)
        return self.over_blocks(layout, passes) if layout.iterations >= 4 else layout

    def strip(self, layout: Layout) -> tuple[int, str]:
        """How many threads of a streamed outer reduction lie side by side, and why."""
        target, busy, least = self.target, busy_rows(layout), layout.thread_rows
        rows = min(ceil_power(busy), target.warp)
        if layout.adjacent or rows <= least:
            return least, "a warp reads one run"
        is_small = busy * layout.vectors <= 4 * target.wave
        if is_small and 4 * ceil_div(busy, rows) * target.portable_cluster < 3 * target.processors:
            return rows // 2, "wider strips of so small an array would leave SMs idle"
        return rows, "few long runs of memory beat many short ones"

    def over_blocks(self, layout: Layout, passes: int) -> Layout:
        """Share a streamed row between blocks, if the rows are too few: a cluster, or splits."""
        target, iterations, groups = self.target, layout.iterations, layout.groups
        wanted, reason = BLOCKS_PER_SM, "so the faster SMs make up for the slower"
        if groups * target.portable_cluster < 4 * target.processors and not layout.adjacent:
            wanted, reason = 4, "they all run at once, and leave few parts to merge"
        wanted = self.decide("blocks per SM", wanted, reason, powers(1, 32))
        splits = max(1, min(wanted * target.processors // groups, iterations // 2))
        largest = min(floor_power(iterations), target.max_cluster)
        usual = min(largest, target.portable_cluster) if passes == 1 else largest
        cluster = min(floor_power(splits), usual)
        terms, blocks = iterations * layout.unroll, counted(groups * cluster, "block")

        # A second launch costs a few microseconds, and for a norm it is a second kernel.
        blocks_per_sm = 4 if passes == 1 or layout.outer else 0.9
        underfills_gpu = groups * cluster < target.processors * blocks_per_sm
        worth_a_launch = splits > cluster and iterations > (4 if passes == 1 else 8) * cluster
        loses_accuracy = terms > cluster * target.serial_terms
        each = counted(ceil_div(iterations, cluster), "iteration")
        reason = f"unsplit, the {target.processors} SMs get {blocks} of {each}"
        if loses_accuracy:
            reason += f", and a thread would add more than {target.serial_terms:,} terms in a row"
        split = (underfills_gpu and worth_a_launch) or loses_accuracy
        if layout.adjacent and splits > 1:
            split, reason = True, "clusters of blocks with so many registers leave SMs idle"
        if not self.decide("split", split, reason, [True, False]):
            limit = f"a cluster is a power of two, and here {largest} blocks at most"
            options = powers(1, largest)
            cluster = self.decide("cluster", cluster, f"it makes {blocks}", options, limit)
            return replace(layout, cluster=cluster)
        splits = max(2, splits, ceil_div(terms, target.serial_terms))
        if passes > 1:
            parts = ceil_div(splits, layout.threads_per_row)
            reason = f"otherwise every thread of the next pass would merge {counted(parts, 'part')}"
            self.merges_once = self.decide(
                "merge launch", parts > MOST_MERGED, reason, [True, False]
            )
        if passes > 1 and not self.merges_once:
            splits = min(splits, max(2, floor_power(math.isqrt(layout.vectors)) // 2))
        return replace(layout, splits=choose.even_parts(iterations, splits))

    def with_columns(self, layout: Layout, held: int) -> tuple[Layout, int]:
        """A few persistent blocks stride through the rows, each keeping its own column sums."""
        target, vectors = self.target, layout.vectors
        needed = ceil_power(ceil_div(vectors, held))
        least, most = min(floor_power(vectors), target.warp), target.max_threads
        cluster = min(ceil_div(needed, most), target.portable_cluster, target.max_cluster)
        per_row = max(min(needed // cluster, most), least)
        reason = f"each holds up to {held} vectors"
        if 4 * layout.row.extent * per_row <= target.wave and 2 * per_row <= min(most, vectors):
            per_row, reason = 2 * per_row, _too_few(layout)
        options = powers(per_row // 2, min(2 * per_row, target.max_block))
        per_row = self.decide("threads per row", per_row, reason, options)
        layout = with_threads(target, layout, per_row, target.threads)
        layout = replace(layout, cluster=cluster, unroll=ceil_div(vectors, per_row * cluster))
        options = [n for n in range(1, 9) if n * layout.block <= target.max_block]
        reason = "more occupancy would leave a thread too few registers"
        blocks = self.decide("blocks per SM", max(1, 512 // layout.block), reason, options)
        registers = min(255, target.register_file // (blocks * layout.block) // 8 * 8)
        return self.grid_stride(layout, blocks * target.processors // cluster), registers

    def grid_stride(self, layout: Layout, groups: int) -> Layout:
        """A thread's rows must all be peeled alike, so that its columns stay the same."""
        period = 1 if layout.head is None else max(1, layout.lanes // layout.thread_rows)
        groups = max(period, groups // period * period)
        always_enough = layout.row == self.space.row and layout.groups <= groups
        return layout if always_enough else replace(layout, max_groups=groups)

    def on_cpu(self, config: ReductionConfig) -> ReductionConfig:
        target, space, layout = self.target, self.space, config.layout
        self.decide("memory space", "global", "the cache keeps a row between passes")
        if self.has_columns:
            least, needed = 2 * target.processors, ceil_div(space.row.extent, target.serial_terms)
            groups = least + needed if sz.varies(needed) else max(least, needed)
            return replace(config, layout=self.grid_stride(layout, groups))
        splits = ceil_div(layout.vectors, target.serial_terms)
        if not self.decide("split", splits > 1, f"a row has {layout.vectors:,} vectors"):
            return config
        ragged = not sz.is_multiple(space.col.extent, layout.lanes)
        if ragged and not layout.outer:  # lanes share Welford's one count
            layout = replace(layout, head=ZERO)
        online = tuple(sort_into_passes(self.view, space, online=True))
        return replace(config, layout=replace(layout, splits=splits), passes=online)


def _count(passes: Sequence[Pass]) -> int:
    return sum(map(bool, passes))


def _in_flight(target: Target, layout: Layout) -> int:
    return target.loads_in_flight * (1 if layout.lanes > 1 else 2)


def _too_few(layout: Layout) -> str:
    return f"{counted(layout.row.extent, 'row')} would not fill the GPU otherwise"
