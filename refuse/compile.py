"""The pipeline, on one page. Each step returns a new value, and changes no earlier one.

front end -> Graph -> passes -> stages -> segments -> kernels -> Executable -> Program
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from refuse import ir
from refuse.errors import ArgumentError
from refuse.fusion.buffers import Bindings, bind_buffers, reuse_arguments
from refuse.fusion.choose import choose_stages
from refuse.fusion.few_buffers import cuts_for_buffers
from refuse.fusion.stages import StagedGraph, make_stages
from refuse.kernel import Target
from refuse.passes.chains.factors import move_row_factors, move_scales
from refuse.passes.chains.find import Chains, find_chains
from refuse.passes.chains.powers import move_peak_scales
from refuse.passes.chains.recompute import Sizes, recompute_frames, sizes_of
from refuse.passes.chains.reductions import as_row_reductions
from refuse.passes.cuts import cut_after
from refuse.passes.float64 import undo_accidental_float64, without_float64
from refuse.passes.matmul_operands import legalize_matmuls
from refuse.passes.precision import decide_precision
from refuse.passes.product_parts import distribute_over_parts, split_products, trim_products
from refuse.passes.scatters import legalize_scatters
from refuse.passes.short_axes import unroll_short_axes
from refuse.passes.simplify import drop_markers, simplify
from refuse.passes.writes import trim_writes
from refuse.runtime.executable import LONG, Executable, KernelLaunch
from refuse.sched import Tuner, chains_to_break, check_topics, schedule_segment
from refuse.sched.buckets import guard_index_width
from refuse.sched.decisions import PLAIN, Choices, Chooser
from refuse.sched.link import link
from refuse.sched.shared_launches import SHARED, share_launches
from refuse.sched.view import ScheduledKernel, SegmentView
from refuse.segment import Segmentation, segment

Emit = Callable[[Sequence[ScheduledKernel]], list[KernelLaunch]]
"""Gives the code of each kernel: from a back end, or from a cache of its work."""


@dataclass(frozen=True)
class Schedule:
    """All that was decided for a graph: an executable is made of it, and reports read it."""

    target: Target
    staged: StagedGraph
    segmentation: Segmentation
    bindings: Bindings
    kernels: list[ScheduledKernel]
    serves: str = ""  # for a report: which other sizes, if they vary

    @property
    def graph(self) -> ir.Graph:
        return self.staged.graph


def optimize(
    graph: ir.Graph, target: Target, cut: object = None, chained: bool = True, unrolled: bool = True
) -> ir.Graph:
    """The passes from graph to graph."""
    graph = trim_writes(drop_markers(graph))
    if not target.has.float64:
        graph = without_float64(graph, target.arch)
    graph = undo_accidental_float64(graph)
    if cut is not None:
        graph = cut_after(graph, cut)
    graph = simplify(legalize_scatters(graph, target))
    graph = unroll_short_axes(graph, target) if unrolled else graph
    if any(isinstance(node, ir.Matmul) for node in graph.nodes):
        graph = _prepare_products(graph, target) if chained else legalize_matmuls(graph, target)
        graph = unroll_short_axes(graph, target) if unrolled else graph  # thin ones are now sums
    return graph


def _prepare_products(graph: ir.Graph, target: Target) -> ir.Graph:
    graph = simplify(distribute_over_parts(split_products(trim_products(graph))))
    for rewrite in (move_scales, as_row_reductions, move_row_factors, move_peak_scales):
        if (chains := find_chains(graph, target)).makers:
            graph = simplify(rewrite(graph, chains))
    return legalize_matmuls(graph, target, find_chains(graph, target))


def schedule(
    graph: ir.Graph, target: Target, forced: Choices | None = None, tuner: Tuner | None = None
) -> Schedule:
    """`forced` choices hold for every kernel that meets them. A `tuner` adds some per segment."""
    forced = dict(forced or {})
    guard_index_width(graph)
    chained = forced.get("chain") is not False
    if not chained:
        del forced["chain"]
    try:
        return _schedule(graph, target, forced, tuner, chained)
    except ArgumentError:
        if not forced:
            raise
        # The choices may be meant for the kernels of a broken chain, or of a plainer plan.
        plain = {**forced, PLAIN: True}
        attempts = [(forced, False), (plain, True)] if chained else []
        for choices, with_chains in (*attempts, (plain, False)):
            with suppress(ArgumentError):
                return _schedule(graph, target, choices, tuner, with_chains)
        raise


def _schedule(
    graph: ir.Graph, target: Target, forced: Choices, tuner: Tuner | None, chained: bool
) -> Schedule:
    forced = dict(forced)
    graph = optimize(graph, target, forced.pop("cut", None), chained, unrolled=PLAIN not in forced)
    stored: set[Sizes] = set()
    while True:
        again = recompute_frames(graph, target, stored) if chained else graph
        try:
            return _planned(again, target, forced, tuner, chained)
        except _StoredAfterAllError as error:
            assert not stored.issuperset(map(sizes_of, error.args))
            stored.update(map(sizes_of, error.args))


class _StoredAfterAllError(Exception):
    """These products were to be made again in several chains, and one of those does not pay."""


def _planned(
    graph: ir.Graph, target: Target, forced: Choices, tuner: Tuner | None, chained: bool
) -> Schedule:
    chains = find_chains(graph, target)
    if not chained:
        chains = chains.without(dict.fromkeys(chains.makers, "what was forced rules out a chain"))
    staged = _staged(graph, target, chains, store_operands=PLAIN in forced)
    plan = _segmented(staged, target, chains, forced, tuner)
    check_topics({name: x for name, x in forced.items() if name != SHARED}, plan.kernels)
    return _with_shared_launches(plan, forced)


def _staged(graph: ir.Graph, target: Target, chains: Chains, store_operands: bool) -> StagedGraph:
    chosen = choose_stages(graph, target, chains, store_operands)
    precision = decide_precision(graph)
    while True:
        staged = make_stages(graph, chosen, precision)
        if not (cuts := cuts_for_buffers(staged, target.max_buffers)):
            return staged
        chosen |= cuts


def _segmented(
    staged: StagedGraph, target: Target, chains: Chains, forced: Choices, tuner: Tuner | None
) -> Schedule:
    """Segment and build, and do it again if a chain does not pay or a kernel passes a limit."""
    unshared = bind_buffers(staged)
    most_stages: dict[ir.Node, int] = {}
    while True:
        segmentation = segment(staged, unshared, target, most_stages, chains)
        bindings = reuse_arguments(staged.graph, segmentation.results, unshared)
        views = [
            SegmentView(staged, segmentation, bindings, target, each.spaces)
            for each in segmentation.segments
        ]
        if reasons := chains_to_break(views, forced):
            if in_vain := chains.made_again.intersection(reasons):
                raise _StoredAfterAllError(*in_vain)
            chains = chains.without(reasons)
            continue
        built = [schedule_segment(view, forced, tuner) for view in views]
        if all(built):
            kernels = [kernel for each in built for kernel in each]
            return Schedule(target, staged, segmentation, bindings, kernels)
        too_large = [view.inside for view, kernels in zip(views, built, strict=True) if not kernels]
        most_stages |= {node: len(inside) // 2 for inside in too_large for node in inside}


def _with_shared_launches(plan: Schedule, forced: Choices) -> Schedule:
    is_long = len(plan.kernels) >= LONG
    if not Chooser(forced).decide(SHARED, is_long, "it is on or off", [True, False]):
        return plan
    bindings = plan.bindings
    lasting = {bindings[node].buffer for node in (*plan.graph.inputs, *plan.segmentation.results)}
    by_parts = {bindings[whole].buffer for whole in plan.staged.parts}
    return replace(plan, kernels=share_launches(plan.kernels, plan.target, lasting, by_parts))


def assemble(plan: Schedule, emit: Emit) -> Executable:
    """The last step. A `Program` loads what it returns, and runs it."""
    results, emitted = plan.segmentation.results, emit(plan.kernels)
    return link(plan.target.arch, plan.graph, results, plan.bindings, plan.kernels, emitted)
