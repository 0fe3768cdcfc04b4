"""Pictures of which thread touches which element, drawn from the addresses that a kernel computes.

A line of a picture is a run of memory, and a cell is one access. Its number is the thread's, and
its colour the warp's.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from refuse import ir
from refuse.explain import words
from refuse.explain.markup import CHARACTER, Markup, clipped, colour, svg, tag
from refuse.explain.model import KernelReport
from refuse.kernel import Buffer
from refuse.kernel.target import SECTOR
from refuse.phrases import counted
from refuse.simulator.addresses import TMA, Requests, requests
from refuse.simulator.memory import WARP

LINES, CELLS = 12, 32  # the most in a picture, and in each of its lines
CELL, HEIGHT = 25, 19  # pixels
MAX_PICTURES = 4
BANK_ROW = 128  # bytes across all the banks of shared memory
MINOR = 16  # an array this many times smaller than the kernel's largest is not drawn


class Cell(NamedTuple):
    offset: int  # from the start of its line
    width: int
    thread: int
    is_first: bool  # of this thread's accesses to the array


class Line(NamedTuple):
    start: int
    cells: tuple[Cell, ...]
    goes_on: bool  # whether the run is longer than what is drawn


class Picture(NamedTuple):
    title: str
    caption: str
    svg: Markup


def pictures(launch: KernelReport) -> list[Picture]:
    """One for each large array, except that those which are touched alike share one."""
    alike: dict[object, list[_Pattern]] = {}
    for pattern in _patterns(launch):
        key = (pattern.block, pattern.caption(), *(line.cells for line in pattern.lines))
        alike.setdefault(key, []).append(pattern)
    found = []
    for group in list(alike.values())[:MAX_PICTURES]:
        title = _title(group)
        found.append(Picture(title, group[0].caption(), group[0].draw(title)))
    return found


def _title(group: list[_Pattern]) -> str:
    first = group[0]
    names: dict[str, dict[str, None]] = {}
    for each in group:
        names.setdefault(each.verb(), {})[each.name] = None
    deeds = " and ".join(f"{verb} {words.listed(list(own))}" for verb, own in names.items())
    title = f"How block {first.block} {deeds}"
    return f"{title}, in shared memory" if first.buffer.shared else title


def _patterns(launch: KernelReport) -> list[_Pattern]:
    """Block 0 shows most arrays. A later one shows those that only part of the grid touches."""
    kernel = launch.scheduled.kernel
    largest = max(buffer.nbytes for buffer in launch.arrays)
    wanted = {buffer for buffer in launch.arrays if buffer.nbytes * MINOR > largest}
    found: dict[Buffer, _Pattern] = {}
    for block in dict.fromkeys((0, kernel.grid // 2, kernel.grid - 1)):
        for buffer, made in requests(kernel, block, LINES, launch.scheduled.sizes).items():
            is_tile = buffer.shared and buffer.nbytes >= LINES * BANK_ROW
            if buffer not in found and (buffer in wanted or (is_tile and block == 0)):
                found[buffer] = _Pattern(launch, block, buffer, made)
        if wanted <= found.keys():
            break
    return sorted(found.values(), key=lambda pattern: pattern.buffer.shared)


class _Pattern:
    """What one block does to one array."""

    def __init__(self, launch: KernelReport, block: int, buffer: Buffer, made: Requests) -> None:
        self.launch, self.block, self.buffer, self.requests = launch, block, buffer, made
        self.name = clipped(words.printable(buffer.name), 24)
        self.node = launch.report.values.get(buffer)
        self.width = max(request.width for request in made)
        self.by_tma = made[0].threads[0] == TMA
        self.span = self.width * (4 if self.by_tma else CELLS)  # of a line, in elements
        if buffer.shared:
            self.span = min(self.span, BANK_ROW // buffer.dtype.itemsize)
        self.lines = list(self._lines())

    def _accesses(self) -> dict[int, Cell]:
        """The first access to start at each address."""
        found: dict[int, Cell] = {}
        busy: set[int] = set()
        for threads, starts, width in self.requests:
            for thread, start in zip(threads.tolist(), starts.tolist(), strict=True):
                found.setdefault(start, Cell(0, width, thread, thread not in busy))
            if width == self.width:  # a peeled end is nobody's first vector
                busy.update(threads.tolist())
        return dict(sorted(found.items()))

    def _runs(self) -> list[list[tuple[int, Cell]]]:
        """A run ends where the addresses jump, and with each of the array's long rows."""
        runs: list[list[tuple[int, Cell]]] = []
        end, row = 0, None
        for start, cell in self._accesses().items():
            if runs and start < end:
                continue  # it overlaps the last
            own = self.row_of(start)
            if not runs or start - end >= self.span // 4 or own != row:
                runs.append([])
            runs[-1].append((start, cell))
            end, row = start + cell.width, own
        return runs

    def _lines(self) -> Iterator[Line]:
        most = LINES // 4 if self.by_tma else LINES
        runs = self._runs()[:most]
        for run in runs:
            lines: list[tuple[int, list[Cell]]] = []
            for start, cell in run:
                if not lines or start + cell.width - lines[-1][0] > self.span:
                    lines.append((start, []))
                lines[-1][1].append(cell._replace(offset=start - lines[-1][0]))
            shown = lines[: most // len(runs)]
            is_cut_short = len(shown) < len(lines)
            for k, (start, cells) in enumerate(shown, 1):
                yield Line(start, tuple(cells), goes_on=is_cut_short and k == len(shown))

    def index_of(self, address: int) -> list[int] | None:
        """The array's element at an address, if its strides make that plain."""
        if self.node is None:
            return None
        shape, strides = self.node.shape, self.strides(self.node)
        index = [0] * len(shape)
        for axis in sorted(range(len(shape)), key=lambda axis: -strides[axis]):
            if shape[axis] > 1 and strides[axis] > 0:
                index[axis], address = divmod(address, strides[axis])
        inside = all(0 <= i < n for i, n in zip(index, shape, strict=True))
        return index if inside and index and not address else None

    def strides(self, node: ir.Node) -> tuple[int, ...]:
        return self.launch.report.schedule.bindings[node].strides

    def row_of(self, address: int) -> int:
        steps = self.strides(self.node) if self.node else ()
        long_enough = [step for step in steps if step >= self.span // 2]
        return address // min(long_enough) if long_enough else 0

    def verb(self) -> str:
        if self.buffer.shared:
            return "fills"
        return "writes" if self.buffer in self.launch.scheduled.kernel.written else "reads"

    def label(self, address: int) -> str:
        index = self.index_of(address)
        return f"{self.name}{index}" if index else f"{self.name} + {address}"

    def caption(self) -> str:
        size = self.buffer.dtype.itemsize
        cell = f"A cell is {counted(self.width, 'element')}, or {self.width * size} B"
        if self.by_tma:
            rows = len(self.requests[0].starts)
            return f"{cell}. No thread touches it: TMA moves {rows} rows at a time."
        if self.buffer.shared:
            return f"{cell}. A column of cells lies in the same banks."
        threads, starts, width = next(x for x in self.requests if x.width == self.width)
        starts = starts[threads // WARP == threads[0] // WARP] + self.buffer.misalignment
        touched = np.unique((starts[:, None] * size + np.arange(width * size)).ravel())
        sectors = len(np.unique(touched // SECTOR))
        used = f"{counted(sectors, 'sector')} of {SECTOR} B"
        caption = f"{cell}. One warp's access takes {used}"
        caption += f", and uses {len(touched) / (sectors * SECTOR):.0%} of the bytes."
        sharing = max(Counter(starts.tolist()).values())
        return f"{caption} {sharing} of its threads share a cell." if sharing > 1 else caption

    def draw(self, title: str) -> Markup:
        labels = [self.label(line.start) for line in self.lines]
        left = round(max(map(len, labels)) * CHARACTER + 12)
        unit = (8 * CELL if self.by_tma else CELL) / self.width
        if self.buffer.shared:
            unit = CELLS * CELL / self.span
        rows = []
        for k, (label, line) in enumerate(zip(labels, self.lines, strict=True)):
            cells = [_cell(cell, unit) for cell in line.cells]
            end = (line.cells[-1].offset + line.cells[-1].width) * unit
            more = tag("text.soft", "…", x=end + 4, y=13) if line.goes_on else None
            name = tag("text.code.soft.end", label, x=-8, y=13)
            rows.append(tag("g", name, cells, more, transform=f"translate({left} {k * HEIGHT})"))
        longest = max(line.cells[-1].offset + line.cells[-1].width for line in self.lines)
        return svg(left + longest * unit + 20, len(rows) * HEIGHT, title, rows)


def _cell(cell: Cell, unit: float) -> Markup:
    x, width = round(cell.offset * unit, 1), round(cell.width * unit, 1)
    classes = colour(cell.thread // WARP) + ("" if cell.is_first else ".again")
    text = str(cell.thread)
    if cell.thread == TMA:
        classes, text = "engine", "TMA"
    box = tag(f"rect.cell.{classes}", x=x, width=max(1.0, width - 1), height=HEIGHT - 1)
    fits = width >= 6 * len(text) + 2
    return Markup(box + (tag("text.n", text, x=x + (width - 1) / 2, y=13) if fits else ""))
