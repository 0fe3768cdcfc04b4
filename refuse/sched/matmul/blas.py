"""On the CPU, a product goes to NumPy's BLAS, whose kernels are tuned for each processor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from refuse import ir
from refuse.dtypes import widened
from refuse.fusion.placement import Frame
from refuse.index import Var
from refuse.ir import Element
from refuse.kernel.emitter import host_view
from refuse.sched.view import Context, Step, traffic


def schedule(context: Context, frame: Frame) -> list[Step]:
    node = frame.anchor.node
    assert isinstance(node, ir.Matmul)
    b = context.builder(1, 1)
    nodes = (node.a, node.b, node)
    axes = [[Var(f"i{k}", n) for k, n in enumerate(each.shape)] for each in nodes]
    left, right, result = map(Element, nodes, (tuple(var.index for var in own) for own in axes))
    loads = (context.loads(frame, [operand])[0] for operand in (left, right))
    accesses = [*loads, context.access(result)]
    for access in accesses:
        b.use(access.buffer, write=access is accesses[-1])
    buffers, wide = b.kernel.buffers, widened(node.dtype)

    def view(k: int, addresses: Sequence[int]) -> Any:
        buffer, address, _ = accesses[k]
        memory = host_view(buffer, addresses[buffers.index(buffer)])
        address, shape = address - buffer.span.start, nodes[k].shape
        strides = [address.stride(var) for var in axes[k]]
        if None in strides:  # a view that has no strides, such as a roll
            grid = dict(zip(axes[k], np.indices(shape, sparse=True), strict=True))
            return np.broadcast_to(memory[address.at(grid)], shape)
        steps = [(stride or 0) * memory.itemsize for stride in strides]
        return as_strided(memory[address.const :], shape, steps)

    def multiply(addresses: Sequence[int]) -> None:
        x, y = (view(k, addresses).astype(wide, copy=False) for k in range(2))
        with np.errstate(all="ignore"):
            np.matmul(x, y, out=view(2, addresses), casting="unsafe")

    b.kernel.library = multiply
    context.decide("main loop", "BLAS", "on the CPU, NumPy's own is the fastest at hand")
    step = context.step(b, "blas", [frame], traffic(accesses))
    step.flops = 2 * node.depth * node.size
    return [step]
