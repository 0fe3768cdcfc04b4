"""The pointwise scheduler: a flat run of vectors, or rows of them where that pays."""

from __future__ import annotations

from dataclasses import dataclass, replace

from refuse import index as ix
from refuse.fusion.placement import Frame
from refuse.index import Div, Index, Var, ceil_div, ceil_power, floor_power
from refuse.kernel.builder import Builder
from refuse.sched.common.accesses import (
    Streams,
    Vectors,
    cheapest_vectors,
    decide_vectors,
    in_memory_order,
    widest,
)
from refuse.sched.common.evaluate import Evaluator
from refuse.sched.common.layout import Layout, Threads
from refuse.sched.pointwise import transpose
from refuse.sched.view import Context, Step

BYTES_IN_FLIGHT = 32  # per thread: with every SM full, enough to cover the latency of memory
UNROLLED_ROWS = 16
CPU_CHUNK = 1024  # vectors per block on a CPU: long enough to hide a block's index arithmetic


@dataclass
class Rows:
    """A frame that is visited row by row; a flat one has a single row."""

    frame: Frame
    streams: Streams
    layout: Layout

    @property
    def grid(self) -> int:
        return self.layout.grid

    def build(self, b: Builder, context: Context, block: Index) -> None:
        layout, written = self.layout, context.written(self.frame)
        threads = Threads(b, layout, block)
        early = self.streams.streamed(layout.col)
        with b.loop("turn", layout.turns, unrolled=layout.turns <= UNROLLED_ROWS) as turn:
            for k, piece in enumerate(threads.pieces(threads.at_row(turn))):
                first_split = ix.require((), threads.split * -1) if k else ()
                with b.when(first_split):
                    for slot, sources in piece.slots(early):
                        place = piece.at(slot)
                        Evaluator(b, context, self.frame, place, sources=sources).write(written)


def schedule(context: Context, frames: list[Frame]) -> list[Step]:
    target = context.target
    options = ix.powers(target.warp, 1024) if target.is_gpu else []
    limit = "a block has a power of two of threads, from one warp to 1,024; on a CPU, one"
    reason = "several such blocks share an SM" if target.is_gpu else "a core runs a block alone"
    threads = context.decide("threads", target.threads, reason, options, limit)
    parts = [choose(context, frame, threads, number) for number, frame in enumerate(frames)]

    # Parts that sweep the same columns run in the same threads, and so share their loads.
    ranges: dict[object, list[Rows | transpose.Tiles]] = {}
    for k, part in enumerate(parts):
        sweeps = isinstance(part, Rows) and part.layout.max_groups == 1
        ranges.setdefault((part.frame.col, part.grid) if sweeps else k, []).append(part)
    b = context.builder(sum(group[0].grid for group in ranges.values()), threads)
    context.cap_registers(b)
    start, shared_bytes = 0, 0
    for group in ranges.values():
        count, b.kernel.shared_bytes = group[0].grid, 0  # a block has one group's tiles
        with b.when(ix.within((), b.block - start, count)):
            block = b.bind("block", count, b.index(b.block - start))
            for part in group:
                part.build(b, context, block)
        start, shared_bytes = start + count, max(shared_bytes, b.kernel.shared_bytes)
    b.kernel.shared_bytes = shared_bytes

    loads = [access for part in parts for access in part.streams.loads]
    stores = [access for part in parts for access in part.streams.stores]
    name = "transpose" if any(isinstance(part, transpose.Tiles) for part in parts) else "pointwise"
    return [context.step(b, name, frames, Streams(loads, stores).traffic)]


def choose(context: Context, frame: Frame, threads: int, number: int) -> Rows | transpose.Tiles:
    target, size = context.target, frame.col.extent
    streams = Streams.of(context, frame)
    ordered = in_memory_order(frame, streams.main, frame.col)
    if ordered is not frame:
        frame, streams = ordered, Streams.of(context, ordered)
    if tiles := transpose.choose(context, frame, streams, threads):
        return tiles

    vectors = cheapest_vectors(streams, target, frame.col)
    width, sweep = _decide_width(context, frame, streams, vectors)
    varies = not sweep and context.usual_rows(frame.col, number) != frame.col
    if width < size:
        frame, streams, vectors = _cut(context, frame, width)
    _, lanes, head, _ = decide_vectors(context, streams, frame.col, vectors)
    layout = Layout(frame.row, frame.col, lanes, head=head, max_groups=1 if sweep else None)
    layout = replace(layout, varying=(frame.row if width < size else frame.col,) * varies)
    open_ended = frame.col in layout.varying  # then the splits must not dwindle to one

    if not target.is_gpu:
        splits = max(ceil_div(layout.vectors, CPU_CHUNK), 1 + open_ended)
        return Rows(frame, streams, replace(layout, splits=splits))
    per_step = lanes * sum(a.buffer.dtype.itemsize for a in streams.streamed(frame.col))
    steps = min(ceil_div(BYTES_IN_FLIGHT, per_step or BYTES_IN_FLIGHT), 2 * target.loads_in_flight)
    reason = f"{BYTES_IN_FLIGHT} B of large loads per thread hide latency; a step has {per_step} B"
    most = min(floor_power(size // lanes // target.wave), layout.vectors)
    if most < floor_power(steps):
        reason = "with more, there would be too few threads to fill the GPU"
    elif not per_step:
        reason = "there is no large load to issue early"
    steps = min(floor_power(steps), most)
    steps = context.decide("steps", 1 if sweep else steps, reason, ix.powers(1, 16))
    team = threads if sweep or open_ended else _team(ceil_div(layout.vectors, steps), threads)
    splits = max(ceil_div(layout.vectors, team * steps), 1 + open_ended)
    layout = replace(layout, inner=team, beside=threads // team, splits=splits, steps=steps)
    return Rows(frame, streams, layout)


def _decide_width(
    context: Context, frame: Frame, streams: Streams, flat: Vectors
) -> tuple[int, bool]:
    """Where to break the elements into rows, and whether each thread sweeps through all rows."""
    size, run = frame.col.extent, _shortest_run(frame.col, streams)
    width, reason = size, "one flat run needs the least index arithmetic"
    if swept := _swept_width(context, frame.col, streams):
        width, reason = swept
    elif run and flat.cost > streams.least_cost(widest(streams, context.target)):
        cost = _cut(context, frame, run)[2].cost
        if cost < flat.cost:
            width = run
            reason = f"an element takes {cost:.1f} instructions by rows, and {flat.cost:.1f} flat"
    limit = "a row is all elements, or ends where an address first jumps"
    chosen = context.decide("row width", width, reason, [size, run or size], limit)
    return chosen, bool(swept) and chosen == width


def _team(slots: int, threads: int) -> int:
    """The most threads per row that leave at most an eighth of them idle, but a warp if need be."""
    team = min(threads, ceil_power(slots))
    while team > 32 and ceil_div(slots, team) * team > slots * 9 // 8:
        team //= 2
    return team


def _cut(context: Context, flat: Frame, width: int) -> tuple[Frame, Streams, Vectors]:
    row, col = Var("row", flat.col.extent // width), Var("col", width)
    frame = flat.substitute({flat.col: row.index * width + col.index}, row, col)
    streams = Streams.of(context, frame)
    return frame, streams, cheapest_vectors(streams, context.target, col)


def _shortest_run(flat: Var, streams: Streams) -> int | None:
    """The distance at which some address or bound first jumps."""
    indices = (i for access in streams.bytes for i in (access.address, *access.mask))
    atoms = (atom for i in indices for atom, _ in i.terms if isinstance(atom, Div))
    runs = (atom.divisor for atom in atoms if atom.numerator == flat.index)
    return min((run for run in runs if flat.extent % run == 0), default=None)


def _swept_width(context: Context, flat: Var, streams: Streams) -> tuple[int, str] | None:
    """If a broadcast operand would leave the cache between rows, a thread should sweep them all."""
    target = context.target
    for access in streams.loads:
        digits = ix.digits(access.address, flat)
        if digits and len(digits) > 1 and not digits[0].stride:
            width, rows = digits[0].place, digits[0].extent
            between = streams.traffic // rows
            rereads = streams.bytes[access] * (rows - 1)
            evicted = 4 * between > target.cache_bytes and 16 * rereads > streams.traffic
            if evicted and width >= 4 * target.wave:
                return width, (
                    f"{between:,} B pass between two uses of {access.buffer.name}, so a flat run "
                    f"would read {rereads:,} B more; a thread keeps its columns for all {rows} rows"
                )
    return None
