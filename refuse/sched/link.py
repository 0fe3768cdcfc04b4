"""Linking scheduled kernels and their code into an executable, with a plan for its memory."""

from collections.abc import Sequence
from dataclasses import replace

from refuse import ir, sizes as sz
from refuse.dtypes import U8
from refuse.fusion.buffers import Bindings
from refuse.index import dense_strides
from refuse.ir import Node
from refuse.kernel import Buffer
from refuse.runtime.executable import Executable, KernelLaunch, Kind, Memory
from refuse.sched.view import ScheduledKernel

# An allocation takes the host half as long as a launch, so small intermediates share one.
SCRATCH_BYTES = 4 << 20
ALIGNMENT = 256


def link(
    arch: str,
    graph: ir.Graph,
    results: Sequence[Node],
    bindings: Bindings,
    kernels: Sequence[ScheduledKernel],
    emitted: Sequence[KernelLaunch],
) -> Executable:
    lifetimes: dict[Buffer, range] = {}
    for k, scheduled in enumerate(kernels):
        for buffer in scheduled.kernel.buffers:
            lifetimes[buffer] = range(lifetimes[buffer].start if buffer in lifetimes else k, k + 1)

    def array(kind: Kind, node: Node, shape: ir.Shape) -> tuple[Buffer, Memory]:
        buffer, is_reshaped = bindings[node].buffer, not sz.same(shape, node.shape)
        strides = dense_strides(shape) if is_reshaped else bindings[node].strides
        name, lifetime = getattr(node, "name", ""), lifetimes.get(buffer, range(0))
        return buffer, Memory(kind, name, shape, node.dtype, strides, lifetime, buffer.misalignment)

    overwritten = {output.overwrites for output in graph.outputs}
    fresh = (pair for pair in zip(results, graph.outputs, strict=True) if not pair[1].overwrites)
    memory = dict(
        array("updated" if x in overwritten else "input", x, x.shape) for x in graph.inputs
    )
    memory.update(array("output", node, output.node.shape) for node, output in fresh)
    scratch_bytes = 0
    largest = {x: sz.most(x.nbytes) for x in lifetimes if x not in memory}
    for buffer, nbytes in sorted(largest.items(), key=lambda item: item[1]):
        own = Memory("intermediate", buffer.name, (buffer.nbytes,), U8, (1,), lifetimes[buffer])
        if buffer.flag:
            own = replace(own, kind="error")
        elif scratch_bytes + nbytes <= SCRATCH_BYTES:
            own = replace(own, kind="scratch", offset=scratch_bytes)
            scratch_bytes += nbytes + -nbytes % ALIGNMENT
        memory[buffer] = own

    numbers = {x: k for things in (memory, graph.scalars) for k, x in enumerate(things)}
    launches = []
    for scheduled, launch in zip(kernels, emitted, strict=True):
        buffers = tuple(numbers[buffer] for buffer in launch.sizes.buffers)
        taken = tuple(numbers[node] for node in scheduled.scalars)
        launches.append(launch._replace(buffers=buffers, scalars=taken))
    scalars = tuple(node.dtype for node in graph.scalars)
    return Executable(arch, tuple(memory.values()), scratch_bytes, scalars, tuple(launches))
