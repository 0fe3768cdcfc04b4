"""On the CPU, a product goes to NumPy's BLAS, whose kernels are tuned for each processor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from refuse import ir
from refuse.dtypes import widened
from refuse.index import Var
from refuse.ir import Element
from refuse.kernel.emitter import host_view
from refuse.placement import Frame
from refuse.sched.context import Context, Step, traffic


def schedule(context: Context, frame: Frame) -> list[Step]:
    node = frame.anchor.node
    assert isinstance(node, ir.Matmul)
    b = context.builder(1, 1)
    nodes = (node.a, node.b, node)
    axes = [[Var(f"i{k}", n) for k, n in enumerate(each.shape)] for each in nodes]
    left, right, result = (
        Element(x, tuple(v.index for v in own)) for x, own in zip(nodes, axes, strict=True)
    )
    accesses = [*context.loads([left]), *context.loads([right]), context.access(result)]
    for access in accesses:
        b.use(access.buffer, write=access is accesses[-1])
    buffers, wide = b.kernel.buffers, widened(node.dtype)

    def view(k: int, addresses: Sequence[int]) -> Any:
        buffer, address, _ = accesses[k]
        memory, address = (
            host_view(buffer, addresses[buffers.index(buffer)]),
            address - buffer.span.start,
        )
        strides = [address.stride(var) for var in axes[k]]
        if None in strides:  # a view that has no strides, such as a roll
            grid = np.indices(nodes[k].shape, sparse=True)
            return np.broadcast_to(
                memory[address.at(dict(zip(axes[k], grid, strict=True)))], nodes[k].shape
            )
        return as_strided(
            memory[address.const :], nodes[k].shape, [(n or 0) * memory.itemsize for n in strides]
        )

    def multiply(addresses: Sequence[int]) -> None:
        x, y, out = (view(k, addresses) for k in range(3))
        with np.errstate(all="ignore"):
            np.matmul(
                x.astype(wide, copy=False), y.astype(wide, copy=False), out=out, casting="unsafe"
            )

    b.kernel.library = multiply
    context.decide("main loop", "BLAS", "on the CPU, NumPy's own is the fastest at hand")
    step = context.step(b, "blas", [frame], traffic(accesses))
    step.flops = 2 * node.depth * node.size
    return [step]
