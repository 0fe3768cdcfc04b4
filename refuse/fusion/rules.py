"""What one kernel may hold. `placement` says what is right, and these rules add what is practical.

Each raises a Refusal, whose message becomes the reason for a cut.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from refuse import ir, sizes as sz
from refuse.fusion import products
from refuse.fusion.buffers import Bindings, memory_order
from refuse.fusion.choose import MAX_INLINED_OPS
from refuse.fusion.last_pass import check_last_pass
from refuse.fusion.placement import IterationSpace, Refusal, Role
from refuse.fusion.stages import LOOP_NAMES, Stage, StagedGraph
from refuse.ir import LOOPS, Node
from refuse.kernel import Target
from refuse.passes.chains.find import Chains

MAX_OPS = 2 * MAX_INLINED_OPS
MAX_STAGES = 64
MAX_ARGUMENTS = 256
MAX_PASSES = 8  # over a row: each computes again what those before it did


@dataclass(frozen=True)
class KernelRules:
    staged: StagedGraph
    bindings: Bindings
    target: Target
    most_stages: Mapping[Node, int]  # for the kernels that were found to need too much
    chains: Chains

    def join(self, spaces: Sequence[IterationSpace]) -> IterationSpace:
        """One space with the members of all, or else a Refusal."""
        stages = [stage for space in spaces for stage in space.stages]
        self.check_size(stages)
        self.check_loops(stages)
        folds = products.folds_among(stages, self.chains)
        products.check_products(stages, folds, self.chains, self.target)
        space = products.extend(max(spaces, key=self.rank), stages, folds)
        self.check_members(space)
        return space

    def check_members(self, space: IterationSpace) -> None:
        members = space.members.values()
        loops = [m for m in members if isinstance(m.node, LOOPS)]
        column_sums = [m.stage for m in loops if m.role is Role.COLUMN]
        if len(loops) > 1 and any(isinstance(m.node, ir.Scan) for m in loops):
            self.check_whole_rows(space, column_sums)
        if isinstance(space.root.node, ir.Reduce):
            elements = (m for m in members if m.role is Role.ELEMENT and m.col != space.col)
            if any(m.node in self.staged.write_backs for m in elements):
                raise Refusal("in rows of another width, it could not be stored over its argument")
            check_last_pass(space, self.staged.results, self.bindings, self.target)
        if column_sums:
            self.check_column_sums(space, column_sums)

    def check_column_sums(self, space: IterationSpace, column_sums: Sequence[Stage]) -> None:
        if not self.runs_along_memory(space.root):
            raise Refusal("neither reduction runs along memory")
        if any(map(self.runs_along_memory, column_sums)):
            raise Refusal("both reductions run along memory, so one would read across it")
        held, room = max(len(column_sums), 2) * space.col.extent, self.target.column_results
        if held > room:
            raise Refusal(f"{held:,} running column sums exceed the {room:,} that fit")

    def check_whole_rows(self, space: IterationSpace, column_sums: Sequence[Stage]) -> None:
        """A scan shares a kernel with other loops only if no row need be split between blocks."""
        target, rows, cols = self.target, space.row.extent, space.col.extent
        if column_sums or any(m.col != space.col for m in space.members.values()):
            raise Refusal("a scan shares a kernel only with work on its own rows")
        has_many_rows = sz.estimate(rows) >= 4 * target.processors
        is_parallel = self.runs_along_memory(space.root) and has_many_rows
        if cols > target.serial_terms * (target.threads if is_parallel else 1):
            raise Refusal(f"a scan's rows of {cols:,} are better split between blocks")

    def rank(self, space: IterationSpace) -> tuple[int, ...]:
        """The space with the highest rank becomes the kernel's."""
        root, size = space.root, sz.estimate(space.root.size)
        looping = isinstance(root.node, LOOPS)
        return space.is_chain, space.reduces_rows, looping, self.runs_along_memory(root), size

    def runs_along_memory(self, stage: Stage) -> bool:
        node = stage.node
        if not isinstance(node, ir.Reduce | ir.Scan):
            return False
        order = [x for x in memory_order(stage, self.bindings) if sz.most(stage.shape[x]) > 1]
        return order[-1] in (node.axes if isinstance(node, ir.Reduce) else (node.axis,))

    def check_size(self, stages: Sequence[Stage]) -> None:
        nodes = {stage.node for stage in stages}
        reads = {read.node for stage in stages for read in stage.reads}
        if any(nodes.intersection(self.staged.parts.get(value, ())) for value in reads):
            raise Refusal("a concatenation is complete only when all its parts are stored")
        ops, arrays = sum(len(stage.inlined) for stage in stages), len(nodes | reads)
        if ops > MAX_OPS or len(stages) > MAX_STAGES or arrays > MAX_ARGUMENTS:
            raise Refusal(f"{ops} ops on {arrays} arrays would take too long to compile")
        if any(len(stages) > self.most_stages.get(node, MAX_STAGES) for node in nodes):
            raise Refusal(f"a larger kernel would pass the limits of {self.target.arch}")

    def check_loops(self, stages: Sequence[Stage]) -> None:
        loops = [stage.node for stage in stages if isinstance(stage.node, LOOPS)]
        kinds = sorted({LOOP_NAMES[type(node)] for node in loops})
        if "scatter" in kinds:
            raise Refusal("a scatter's threads learn from its indices which elements they have")
        if "scan" in kinds and "matmul" in kinds:
            raise Refusal("a matmul and a scan spread their threads in different ways")
        if len(loops) > MAX_PASSES and (passes := _passes(stages, self.staged)) > MAX_PASSES:
            raise Refusal(f"each of {passes} reductions in a row would redo the work before it")


def _passes(stages: Sequence[Stage], staged: StagedGraph) -> int:
    """The longest chain of loops among these stages, each of which waits for the one before."""
    depths: dict[Node, int] = {}
    for stage in sorted(stages, key=lambda stage: staged.order[stage.node]):
        before = max((depths.get(read.node, 0) for read in stage.reads), default=0)
        depths[stage.node] = before + 1 if isinstance(stage.node, LOOPS) else before
    return max(depths.values())
