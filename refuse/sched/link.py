"""Linking scheduled kernels and their code into an executable, with a plan for its memory."""

from collections.abc import Sequence
from dataclasses import replace

from refuse import ir, sizes as sz
from refuse.dtypes import U8
from refuse.fusion.buffers import Bindings
from refuse.index import ceil_div, dense_strides
from refuse.ir import Node
from refuse.kernel import Buffer
from refuse.runtime.executable import LONG, Executable, KernelLaunch, Kind, Memory
from refuse.sched.view import ScheduledKernel

# An allocation takes the host longer than a small kernel takes the GPU, so small intermediates
# share one. In a long plan, so do all whose sizes are fixed.
SMALL_BYTES, SCRATCH_BYTES = 4 << 20, 16 << 20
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
    others = {x: lifetime for x, lifetime in lifetimes.items() if x not in memory}
    places = _pack({x: lifetime for x, lifetime in others.items() if not x.flag}, len(kernels))
    for buffer, lifetime in others.items():
        kind: Kind = "error" if buffer.flag else "scratch" if buffer in places else "intermediate"
        own = Memory(kind, buffer.name, (buffer.nbytes,), U8, (1,), lifetime)
        memory[buffer] = replace(own, offset=places[buffer].start) if buffer in places else own
    scratch_bytes = max((place.stop for place in places.values()), default=0)

    numbers = {x: k for things in (memory, graph.scalars) for k, x in enumerate(things)}
    launches = []
    for scheduled, launch in zip(kernels, emitted, strict=True):
        buffers = tuple(numbers[buffer] for buffer in launch.sizes.buffers)
        taken = tuple(numbers[node] for node in scheduled.scalars)
        launches.append(launch._replace(buffers=buffers, scalars=taken))
    scalars = tuple(node.dtype for node in graph.scalars)
    return Executable(arch, tuple(memory.values()), scratch_bytes, scalars, tuple(launches))


def _pack(lifetimes: dict[Buffer, range], launches: int) -> dict[Buffer, range]:
    """The bytes of the buffers that share, each in the first gap that is free when it is born."""
    places: dict[Buffer, range] = {}
    live: list[Buffer] = []
    for buffer, lifetime in lifetimes.items():
        nbytes, start = ceil_div(sz.most(buffer.nbytes), ALIGNMENT) * ALIGNMENT, 0
        live = [x for x in live if lifetimes[x].stop > lifetime.start]
        for place in sorted((places[x] for x in live), key=lambda place: place.start):
            if start + nbytes > place.start:
                start = max(start, place.stop)
        is_small = nbytes <= SMALL_BYTES and start + nbytes <= SCRATCH_BYTES
        if is_small or (launches >= LONG and not sz.varies(buffer.nbytes)):
            places[buffer] = range(start, start + nbytes)
            live.append(buffer)
    return places
