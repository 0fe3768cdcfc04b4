"""The graph, drawn like a history of commits: a row for each op, and a rail for each live value.

A kernel is a coloured box around its rows, so a rail that leaves a box is a trip through memory.
An op that two kernels both compute has a row in each.
"""

from __future__ import annotations

import heapq
import itertools
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from refuse import ir
from refuse.explain import words
from refuse.explain.markup import CHARACTER, Markup, clipped, colour, svg, tag
from refuse.explain.model import KernelReport, Report, is_literal, source_line
from refuse.ir import LOOPS, Node
from refuse.kernel import Buffer

ROW, RAIL, MARGIN = 21, 15, 16  # pixels
MAX_RAILS_WIDTH = 240
LABEL, TYPE, SOURCE = 30, 24, 76  # the most characters in each column


@dataclass(eq=False)
class _Row:
    kind: str  # a class of picture.css
    label: str
    node: Node | None
    operands: list[_Row] = field(default_factory=list)
    rail: int = 0
    y: float = 0


def draw(report: Report) -> Markup:
    stores: dict[Buffer, list[_Row]] = {}
    kernels = {launch: list(_rows(launch, stores)) for launch in report.launches}
    rows = [row for each in kernels.values() for row in each]
    return _Drawing(rows).draw(report, kernels)


def _rows(launch: KernelReport, stores: dict[Buffer, list[_Row]]) -> Iterator[_Row]:
    """A load comes just before its first use. `stores` has the rows that wrote each buffer."""
    bindings, kernel = launch.report.schedule.bindings, launch.scheduled.kernel
    rows: dict[Node, _Row] = {}

    def load(buffer: Buffer, node: Node | None) -> _Row:
        writers = [] if isinstance(node, ir.Input) else stores.get(buffer, [])
        return _Row("load", f"load {words.printable(buffer.name)}", node, list(writers))

    def store(buffers: list[Buffer], node: Node | None, operands: list[_Row]) -> _Row:
        row = _Row("store", f"store {words.printable(buffers[0].name)}", node, operands)
        for buffer in buffers:
            stores.setdefault(buffer, []).append(row)
        return row

    resumed = [load(buffer, None) for buffer in launch.scheduled.workspace(written=False)[:1]]
    yield from resumed
    for node in launch.nodes:
        is_loop = isinstance(node, LOOPS)
        merges_partial_results = is_loop and launch.scheduled.is_final
        operands = {} if merges_partial_results else dict.fromkeys(node.operands)
        for x in operands:
            if x not in rows and x in bindings and bindings[x].buffer in kernel.buffers:
                rows[x] = load(bindings[x].buffer, x)
                yield rows[x]
        taken = [rows[x] for x in operands if x in rows] + (resumed if is_loop else [])
        if taken and words.is_plumbing(node):
            rows[node] = taken[0]
        else:
            rows[node] = _Row(_kind(node), _label(node), node, taken)
            yield rows[node]
        if node in launch.scheduled.stored:
            yield store([bindings[node].buffer], node, [rows[node]])
    if unfinished := launch.scheduled.workspace(written=True):
        used = {operand for row in rows.values() for operand in row.operands}
        loops = (row for row in rows.values() if row.kind == "loop")
        yield store(unfinished, None, [row for row in loops if row not in used])


def _kind(node: Node) -> str:
    if isinstance(node, LOOPS):
        return "loop"
    return "view" if isinstance(node, ir.View | ir.Copy | ir.Pad | ir.Concat) else "op"


def _label(node: Node) -> str:
    """The op, and the literals that it takes."""
    literals = []
    for operand in filter(is_literal, node.operands):
        while operand.operands:
            operand = operand.operands[0]
        literals.append(words.number(operand.value) if type(operand) is ir.Constant else "scalar")
    return " ".join([ir.op_name(node), *literals])


def _lay_rails(rows: list[_Row]) -> None:
    """Each value takes the first free rail, and frees it at its last use."""
    last_user = {operand: row for row in rows for operand in row.operands}
    free: list[int] = []
    unused = itertools.count()
    for row in rows:
        for operand in dict.fromkeys(row.operands):
            if last_user[operand] is row:
                heapq.heappush(free, operand.rail)
        row.rail = heapq.heappop(free) if free else next(unused)
        if row not in last_user:
            heapq.heappush(free, row.rail)


class _Drawing:
    def __init__(self, rows: list[_Row]) -> None:
        _lay_rails(rows)
        self.rows = rows
        rails = max(row.rail for row in rows) + 1
        self.pitch = min(RAIL, MAX_RAILS_WIDTH / rails)
        self.label_x = 2 * MARGIN + rails * self.pitch
        labels = [row.label for row in rows]
        types = [words.array_type(row.node) for row in rows if row.node]
        sources = [self.source(row) for row in rows]
        self.type_x = self.label_x + _column(labels, LABEL)
        self.source_x = self.type_x + _column(types, TYPE)
        self.width = max(720, self.source_x + _column(sources, SOURCE))

    def draw(self, report: Report, kernels: dict[KernelReport, list[_Row]]) -> Markup:
        parts, y = [], 1.0
        for launch, rows in kernels.items():
            lines = list(self.cut_lines(launch))
            for line in lines:
                y += ROW * 0.85
                parts.append(tag("text.cut", line, x=self.label_x, y=y))
            if lines:
                y += 12
            for k, row in enumerate(rows):
                row.y = y + ROW * (k + 2)
            height = ROW * (len(rows) + 2) - 4
            parts.append(self.box(launch, rows, y, height))
            y += height + 8
        rails = [self.rail(operand, row) for row in self.rows for operand in row.operands]
        dots = [self.dot(row, launch) for launch, rows in kernels.items() for row in rows]
        return svg(self.width, y - 6, f"The graph of {report.name}", parts, rails, dots)

    def cut_lines(self, launch: KernelReport) -> Iterator[str]:
        room = int((self.width - self.label_x - MARGIN) / 6.9)
        for crossing in launch.cuts:
            yield from textwrap.wrap(f"Cut at {crossing.name}. {crossing.why}", room)

    def box(self, launch: KernelReport, rows: list[_Row], y: float, height: float) -> Markup:
        scheduled = launch.scheduled
        title = tag("tspan.title", f"Kernel {launch.number}, {launch.name}")
        costs = f"{scheduled.scheduler} · {words.amount(scheduled.bytes_moved)}"
        parts = [
            tag("rect.box", x=1, y=y, width=self.width - 2, height=height, rx=9),
            tag("text", title, tag("tspan.soft", costs, dx=12), x=self.label_x, y=y + ROW),
        ]
        shown = ""
        for row in rows:
            baseline = row.y + 4
            label = clipped(row.label, LABEL)
            parts.append(tag(f"text.code.{row.kind}", label, x=self.label_x, y=baseline))
            if row.node:
                sizes = clipped(words.array_type(row.node), TYPE)
                parts.append(tag("text.code.soft", sizes, x=self.type_x, y=baseline))
            if (source := self.source(row)) and source != shown:
                parts.append(tag("text.code", clipped(source, SOURCE), x=self.source_x, y=baseline))
                shown = source
        return tag(f"g.{colour(launch.number - 1)}", parts)

    def source(self, row: _Row) -> str:
        origin = row.node.origin if row.node and row.kind not in ("load", "store") else None
        return (source_line(origin).strip() or words.place(origin)) if origin else ""

    def x(self, row: _Row) -> float:
        return round(MARGIN * 1.25 + row.rail * self.pitch, 1)

    def rail(self, operand: _Row, user: _Row) -> Markup:
        """Straight down the operand's rail, and then one bend into its user."""
        x, to, bend = self.x(operand), self.x(user), user.y - ROW * 0.7
        path = f"M{x:g} {operand.y:g}V{bend:g}Q{x:g} {user.y:g} {to:g} {user.y:g}"
        return tag("path.rail.memory" if operand.kind == "store" else "path.rail", d=path)

    def dot(self, row: _Row, launch: KernelReport) -> Markup:
        classes, x = f"dot.{row.kind}.{colour(launch.number - 1)}", self.x(row)
        if row.kind in ("load", "store"):
            return tag(f"rect.{classes}", x=x - 4.5, y=row.y - 4.5, width=9, height=9, rx=1.5)
        return tag(f"circle.{classes}", cx=x, cy=row.y, r=6 if row.kind == "loop" else 3.75)


def _column(texts: list[str], limit: int) -> float:
    return min(limit, max(map(len, texts), default=0)) * CHARACTER + MARGIN * 1.5
