"""What there is to say about a schedule, ready to be laid out as text or as a page."""

from __future__ import annotations

import linecache
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from refuse import emit_cpu, emit_ptx, ir
from refuse.compile import Schedule
from refuse.concurrency import cached_property
from refuse.errors import Origin
from refuse.explain import words
from refuse.explain.words import amount, duration, listed, printable
from refuse.fusion.buffers import overwritten_buffers
from refuse.fusion.stages import footprint, loop_reason
from refuse.graph.scatters import into_argument
from refuse.ir import LOOPS, Node
from refuse.kernel import Buffer, Kernel, Target
from refuse.phrases import counted
from refuse.sched.common.accesses import traffic
from refuse.sched.common.memory import Access
from refuse.sched.decisions import Decision
from refuse.sched.view import ScheduledKernel

NEXT_PART = "Horizontal fusion adds a part. For its work of another shape:"
NEAR = 1.005  # so small an excess of bytes is not worth a figure


def roofline(scheduled: ScheduledKernel, target: Target) -> tuple[float, float]:
    """The seconds of a launch's bytes, and of its arithmetic. The longer one bounds it."""
    rate = target.processors * target.sm_flops
    if scheduled.tensor_dtype is not None:  # they take as many bytes per cycle, whatever the type
        rate = target.tensor_flops * 2 / scheduled.tensor_dtype.itemsize
    flops = scheduled.flops or 2 * scheduled.instructions  # each takes the time of an FMA
    return scheduled.bytes_moved / target.bandwidth, flops / rate


def llvm_listing(kernel: Kernel, target: Target) -> str:
    return emit_cpu.to_llvm(kernel) if target.has.serial else emit_ptx.to_llvm(kernel, target)


class Crossing(NamedTuple):
    """What goes through memory to a later kernel, and why."""

    name: str
    reader: int
    what: str
    why: str


@dataclass(eq=False)
class KernelReport:
    """One kernel of a report. They are numbered from 1."""

    number: int
    scheduled: ScheduledKernel
    report: Report

    @property
    def name(self) -> str:
        return self.scheduled.kernel.name

    @property
    def arrays(self) -> list[Buffer]:
        return [buffer for buffer in self.scheduled.kernel.buffers if not buffer.flag]

    @cached_property
    def nodes(self) -> list[Node]:
        """What it computes, less the literals."""
        return [x for x in self.scheduled.nodes if x in self.scheduled.stored or not is_literal(x)]

    @cached_property
    def origins(self) -> list[Origin]:
        """The user's lines that it covers."""
        return sorted({node.origin for node in self.nodes if node.origin})

    @property
    def cuts(self) -> list[Crossing]:
        return [crossing for crossing in self.report.crossings if crossing.reader == self.number]

    @property
    def shape(self) -> str:
        kernel = self.scheduled.kernel
        if self.scheduled.library:
            return "one library call"
        text = f"{counted(kernel.grid, 'block')} of {counted(kernel.block, 'thread')}"
        if kernel.shared_bytes >= 1000:
            text += f", each with {amount(kernel.shared_bytes)} of shared memory"
        return f"{text}, in clusters of {kernel.cluster}" if kernel.cluster > 1 else text

    @cached_property
    def parts(self) -> list[tuple[Decision, ...]]:
        """Its decisions. Horizontal fusion adds a part for each other way of working."""
        own, *spaces = (tuple(map(_in_words, each)) for each in self.scheduled.config.sections)
        first, *others = dict.fromkeys(spaces) or [()]
        return [own + first, *others]

    @cached_property
    def seconds(self) -> float:
        return max(roofline(self.scheduled, self.report.target))

    @property
    def traffic(self) -> str:
        """Its bytes, against touching each of the graph's arrays once."""
        kernel, schedule = self.scheduled.kernel, self.report.schedule
        overwritten = overwritten_buffers(schedule.graph, schedule.bindings)
        written = [x for x in self.arrays if x in kernel.written]
        read = [x for x in self.arrays if x not in written or x in overwritten]
        moved, once = self.scheduled.bytes_moved, sum(x.nbytes for x in read + written)
        partial = sum(x.nbytes for x in self.arrays if x.workspace)
        verdict = "each byte once"
        if moved > once * NEAR:
            verdict = f"of which {amount(moved - once)} is read again"
        elif partial:
            verdict = f"of which {amount(min(partial, moved))} is partial results"
        reads = f"reads {_names(read)}, and " if read else ""
        return f"It {reads}writes {_names(written)}: {amount(moved)}, {verdict}."

    @property
    def bound(self) -> str:
        target = self.report.target
        memory, arithmetic = roofline(self.scheduled, target)
        bytes_take = f"At {amount(target.bandwidth)}/s that takes {duration(memory)}"
        flops = self.scheduled.flops
        winner = "arithmetic" if arithmetic > memory else "memory"
        if not flops and winner == "memory":
            return f"{bytes_take}."
        work = words.work(flops) if flops else f"{self.scheduled.instructions:.2g} instructions"
        flops_take = f"its {work} take {duration(arithmetic)}"
        return f"{bytes_take}, and {flops_take}, so {winner} sets the pace."


class Report:
    def __init__(self, name: str, schedule: Schedule) -> None:
        self.name, self.schedule, self.target = printable(name), schedule, schedule.target
        self.launches = [KernelReport(k, x, self) for k, x in enumerate(schedule.kernels, 1)]
        self.bytes_moved = sum(scheduled.bytes_moved for scheduled in schedule.kernels)

    @cached_property
    def min_bytes(self) -> int:
        """What is used of each input, and what is written of each output, once."""
        staged, graph = self.schedule.staged, self.schedule.graph
        reads: dict[Node, list[Access]] = {node: [] for node in graph.inputs}
        for node, stage in staged.stages.items():
            for read in stage.reads:
                is_replaced = ir.op_name(node) == "scatter" and read.node is staged.initials[node]
                if read.node in reads and not is_replaced:
                    binding = self.schedule.bindings[read.node]
                    reads[read.node].append(Access(binding.buffer, binding.address(read.index)))
        inputs = (min(footprint(node), traffic(accesses)) for node, accesses in reads.items())
        return sum(inputs) + sum(map(_written_bytes, graph.outputs))

    @cached_property
    def values(self) -> dict[Buffer, Node]:
        """The value that fills each buffer. Partial results are none of the graph's values."""
        bindings = self.schedule.bindings
        return {bindings[x].buffer: x for x in sorted(bindings, key=lambda node: node.size)}

    @cached_property
    def seconds(self) -> float:
        return sum(launch.seconds for launch in self.launches)

    @property
    def headline(self) -> str:
        if not self.launches:
            return "There is nothing to compute, so no kernel runs."
        moved, least = self.bytes_moved, self.min_bytes
        if moved <= least:
            verdict = "which is the minimum"
        elif moved <= least * NEAR:
            verdict = "within 0.5% of the minimum"
        else:
            verdict = f"{moved / least:.2f} times the minimum of {amount(least)}"
        count = len(self.launches)
        kernels = "1 kernel moves" if count == 1 else f"{count:,} kernels move"
        bound = f"The roofline is {duration(self.seconds)}"
        if self.target.is_nominal:
            bound += ", at a nominal speed: the device does not tell its own"
        return f"{kernels} {amount(moved)}, {verdict}. {bound}."

    @cached_property
    def repeats(self) -> dict[KernelReport, KernelReport]:
        """For a kernel that runs the same lines in the same way as an earlier one, that one."""
        first: dict[object, KernelReport] = {}
        found = {}
        for launch in self.launches:
            spans = [(x.dtype, x.span) for x in launch.arrays]
            written = (node for node in launch.nodes if not words.is_plumbing(node))
            ops = sorted((ir.op_name(node), node.shape) for node in written)
            decided = [decision[:2] for decision in launch.scheduled.decisions]
            key = (launch.shape, *launch.origins, *decided, *spans, *ops)
            if first.setdefault(key, launch) is not launch:
                found[launch] = first[key]
        return found

    @cached_property
    def kinds(self) -> dict[KernelReport, int]:
        """The kernels that repeat no earlier one, and how often the likes of each run."""
        return Counter(self.repeats.get(launch, launch) for launch in self.launches)

    @cached_property
    def crossings(self) -> list[Crossing]:
        """One for each array and each later kernel that reads it, in the order of the readers."""
        cuts = defaultdict(list)
        for cut in self.schedule.segmentation.cuts:
            cuts[self.schedule.bindings[cut.value].buffer].append(cut)
        writers: dict[Buffer, list[int]] = defaultdict(list)
        found = []
        for launch in self.launches:
            nodes, written = set(launch.scheduled.segment_nodes), launch.scheduled.kernel.written
            for buffer in launch.arrays:
                own = [cut for cut in cuts[buffer] if cut.user in nodes]
                kernels = "kernels" if len(writers[buffer]) > 1 else "kernel"
                route = f"from {kernels} {listed(writers[buffer])} to kernel {launch.number}"
                if own and writers[buffer]:
                    value, user = own[0].value, own[0].user
                    what = f"{words.mention(value)}, {words.array_type(value)}"
                    why = f"It cannot share a kernel with {words.mention(user)}: {own[0].reason}."
                    why += self._why_a_stage(value)
                elif writers[buffer] and buffer.workspace:
                    what = amount(sum(x.nbytes for x in launch.scheduled.workspace(written=False)))
                    why = "Several blocks each make part of a result, and cannot wait for the rest."
                else:
                    continue
                name = printable(buffer.name)
                what = f"{name} ({what}) goes {route}."
                found.append(Crossing(name, launch.number, what, words.shortened(printable(why))))
            for buffer in written:
                writers[buffer].append(launch.number)
        return list(dict.fromkeys(found))

    def _why_a_stage(self, value: Node) -> str:
        stage = self.schedule.staged.stages.get(value)
        if stage is None or (isinstance(value, LOOPS) and stage.reason == loop_reason(value)):
            return ""
        return f" This value is the one stored, because {stage.reason}."


def _written_bytes(output: ir.Output) -> int:
    updates = [node.updates.nbytes for node in into_argument(output)]
    return min(sum(updates), output.node.nbytes) if updates else output.node.nbytes


def source_line(origin: Origin) -> str:
    """Empty if Python cannot find the file."""
    return printable(linecache.getline(origin.file, origin.line).rstrip().expandtabs(4))


def is_literal(node: Node) -> bool:
    """Whether the node is a constant or a scalar argument, however it is viewed or widened."""
    while isinstance(node, ir.View | ir.Copy) or words.is_plumbing(node):
        node = node.operands[0]
    return isinstance(node, ir.Constant | ir.Scalar)


def _names(buffers: list[Buffer]) -> str:
    return listed(list(dict.fromkeys(printable(buffer.name) for buffer in buffers)))


def _in_words(decision: Decision) -> Decision:
    """With text for its value and its alternatives."""

    def spelled(value: object) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return f"{value:,}" if isinstance(value, int) else str(value)

    topic, value, reason, others = decision
    reason = words.shortened(printable(reason))
    return Decision(topic, printable(spelled(value)), reason, tuple(map(spelled, others)))
