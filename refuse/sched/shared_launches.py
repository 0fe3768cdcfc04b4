"""Kernels that need nothing of each other share a launch, in which each has blocks of its own.

An optimizer has a few small kernels for every parameter, and launching one takes longer than
running it. This comes after scheduling, so it can join any pointwise kernels and reductions.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from refuse import sizes as sz
from refuse.concurrency import cached_property
from refuse.dtypes import BOOL, I32, DType
from refuse.index import ceil_div
from refuse.ir import Node
from refuse.kernel import Buffer, Kernel, Target, statements as st
from refuse.kernel.statements import Const, Statement, Value
from refuse.sched.decisions import Config, Decision
from refuse.sched.limits import excess
from refuse.sched.view import ScheduledKernel

SHARED = "shared launches"  # the topic, for `force`
MOST_PARTS = 32  # each is more code to compile
BRIEF_SECONDS = 6e-6  # for so short a time it does not matter how many blocks share an SM
EARLY_BYTES = 4 << 20  # of intermediates that a kernel may write before its turn
_ALONE = ("matmul", "chain", "blas", "scan", "clear")  # these want the GPU to themselves


@dataclass(frozen=True)
class SharedConfig(Config):
    parts: tuple[ScheduledKernel, ...]

    @property
    def sections(self) -> tuple[tuple[Decision, ...], ...]:
        return self.decisions, *(part.decisions for part in self.parts)


@dataclass(frozen=True, eq=False)
class SharedLaunch(ScheduledKernel):
    config: SharedConfig

    @cached_property
    def nodes(self) -> list[Node]:
        return _in_order([node for part in self.config.parts for node in part.nodes])

    @property
    def instructions(self) -> int:
        return sum(part.instructions for part in self.config.parts)


def share_launches(
    kernels: Sequence[ScheduledKernel],
    target: Target,
    lasting: Collection[Buffer],
    by_parts: Collection[Buffer],
) -> list[ScheduledKernel]:
    """Each kernel joins the first launch that suits it, after all that it must wait for.

    `lasting` buffers are arguments and results. Those filled `by_parts` are stored only once.
    """
    launches: list[list[ScheduledKernel]] = []
    written: dict[Buffer, int] = {}  # the last launch that does so
    read: dict[Buffer, int] = {}
    for each in kernels:
        buffers, stores = [x for x in each.kernel.buffers if not x.flag], each.kernel.written
        parts = stores.intersection(by_parts) if each.scheduler != "scatter" else ()
        waits = [written.get(x, -1) for x in buffers if x not in parts]
        waits += [read.get(x, -1) for x in buffers if x in stores]
        if sum(sz.most(x.nbytes) for x in stores if x not in lasting) > EARLY_BYTES:
            waits.append(len(launches) - 2)  # it may join only the last
        later = range(max([*waits, -1]) + 1, len(launches))
        k = next((k for k in later if _may_join(launches[k], each, target)), len(launches))
        if k == len(launches):
            launches.append([])
        launches[k].append(each)
        for buffer in buffers:
            uses = written if buffer in stores else read
            uses[buffer] = max(uses.get(buffer, k), k)
    return [_joined(parts) if len(parts) > 1 else parts[0] for parts in launches]


def _may_join(parts: list[ScheduledKernel], new: ScheduledKernel, target: Target) -> bool:
    """No part may lose by the others' registers, and none may miss threads at a barrier."""
    if len(parts) == MOST_PARTS or not (_is_movable(new) and _is_movable(parts[0])):
        return False
    parts = [*parts, new]
    kernels = [part.kernel for part in parts]
    block = max(kernel.block for kernel in kernels)
    long = [x for x in parts if x.bytes_moved > BRIEF_SECONDS * target.bandwidth]
    if long and len({_kind(x) for x in parts if x in long or not _is_slight(x)}) > 1:
        return False
    if any(x.kernel.block < block for x in long):
        return False
    if any(x.block < block and (x.shared_bytes or x.block % target.warp) for x in kernels):
        return False
    if len({kernel.cluster for kernel in kernels} - {1}) > 1:
        return False
    return not excess([replace(new, kernel=_outline(kernels))], target)


def _is_movable(each: ScheduledKernel) -> bool:
    is_fixed = not (each.sizes or sz.varies(each.kernel.grid) or sz.varies(each.bytes_moved))
    return is_fixed and not each.scheduler.startswith(_ALONE)


def _kind(each: ScheduledKernel) -> tuple[str, int]:
    return each.scheduler, each.kernel.min_blocks_per_sm


def _is_slight(each: ScheduledKernel) -> bool:
    return each.scheduler == "pointwise" and each.kernel.grid == 1


def _outline(kernels: Sequence[Kernel]) -> Kernel:
    """The launch of them all, without its body."""
    cluster, main = max(x.cluster for x in kernels), max(kernels, key=lambda x: x.grid * x.block)
    block, promised = max(x.block for x in kernels), Counter[Buffer]()
    for kernel in kernels:
        promised.update(kernel.promised)
    return Kernel(
        main.name,
        sum(ceil_div(x.grid, cluster) * cluster for x in kernels),
        block,
        [],
        [*dict.fromkeys(buffer for x in kernels for buffer in x.buffers)],
        set().union(*(x.written for x in kernels)),
        [value for x in kernels for value in x.scalars],
        shared_bytes=max(x.shared_bytes for x in kernels),
        cluster=cluster,
        min_blocks_per_sm=main.min_blocks_per_sm if main.block == block else 0,
        promised=dict(promised),
    )


def _joined(parts: list[ScheduledKernel]) -> SharedLaunch:
    launch, start = _outline([part.kernel for part in parts]), 0

    def let(op: str, *args: Value, dtype: DType = I32) -> Value:
        launch.body.append(st.Let(result := Value(dtype), op, args))
        return result

    def is_below(value: Value, limit: int) -> Value:
        return let("less", value, Const(I32, number=limit, size=True), dtype=BOOL)

    thread, block = let("thread"), let("block")
    for kernel in (part.kernel for part in parts):
        first = Const(I32, number=start, size=True)
        tests = [
            let("greater_equal", block, first, dtype=BOOL),
            is_below(block, start + kernel.grid),
        ]
        if kernel.block < launch.block:
            tests.append(is_below(thread, kernel.block))
        while len(tests) > 1:
            tests.append(let("bitwise_and", tests.pop(), tests.pop(), dtype=BOOL))
        launch.body.append(st.If(tests[0], [_renumbered(x, block, first) for x in kernel.body]))
        start += ceil_div(kernel.grid, launch.cluster) * launch.cluster

    reason = f"these {len(parts)} kernels need nothing of each other, and a launch takes time"
    return SharedLaunch(
        launch,
        max(parts, key=lambda part: part.bytes_moved).scheduler,
        SharedConfig(tuple(parts), decisions=(Decision(SHARED, True, reason, (False,)),)),
        sum(part.bytes_moved for part in parts),
        [node for part in parts for node in part.scalars],
        (),
        _in_order([node for part in parts for node in part.segment_nodes]),
        set().union(*(part.stored for part in parts)),
        {node: cost for part in parts for node, cost in part.costs.items()},
    )


def _renumbered(statement: Statement, block: Value, first: Value) -> Statement:
    if isinstance(statement, st.Let) and statement.op == "block":
        return st.Let(statement.result, "subtract", (block, first))
    return statement


def _in_order(nodes: list[Node]) -> list[Node]:
    return sorted(set(nodes), key=lambda node: node.serial)
