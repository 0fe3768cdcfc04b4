"""The least time that a launch can take: that of its bytes or of its arithmetic, if longer."""

from typing import NamedTuple

from refuse.kernel import Kernel, Target, tensor
from refuse.kernel.statements import walk
from refuse.sched.view import Step

SM_FLOPS = 128 * 2 * 1.75e9  # without tensor cores: 128 fused multiply-adds per cycle


class Roofline(NamedTuple):
    memory_seconds: float
    arithmetic_seconds: float  # only a matmul's is counted

    @property
    def seconds(self) -> float:
        return max(self)


def roofline(step: Step, target: Target) -> Roofline:
    arithmetic = step.flops / _flop_rate(step.kernel, target) if step.flops else 0.0
    return Roofline(step.bytes_moved / target.bandwidth, arithmetic)


def _flop_rate(kernel: Kernel, target: Target) -> float:
    """Tensor cores take the same number of bytes per cycle, whatever their type."""
    for statement in walk(kernel.body):
        if isinstance(statement, tensor.Mma):
            return target.tensor_flops * 2 / statement.dtype.itemsize
        if isinstance(statement, tensor.Multiply):
            return target.tensor_flops * 2 / statement.a[0].map.buffer.dtype.itemsize
    return target.processors * SM_FLOPS if target.is_gpu else target.tensor_flops
