"""The least time that a launch can take: that of its bytes or of its arithmetic, if longer."""

from typing import NamedTuple

from refuse.kernel import Target
from refuse.sched.view import ScheduledKernel


class Roofline(NamedTuple):
    memory_seconds: float
    arithmetic_seconds: float  # only a matmul's is counted

    @property
    def seconds(self) -> float:
        return max(self)


def roofline(scheduled: ScheduledKernel, target: Target) -> Roofline:
    rate = target.processors * target.sm_flops
    if scheduled.tensor_dtype is not None:  # they take as many bytes per cycle, whatever the type
        rate = target.tensor_flops * 2 / scheduled.tensor_dtype.itemsize
    return Roofline(scheduled.bytes_moved / target.bandwidth, scheduled.flops / rate)
