"""The matmul scheduler: picks a main loop for the operands and the device."""

from refuse.placement import Frame
from refuse.sched.context import Context, Step
from refuse.sched.matmul import blas, fma
from refuse.sched.matmul.problem import Problem


def schedule(context: Context, frame: Frame) -> list[Step]:
    if not context.target.is_gpu:
        return blas.schedule(context, frame)
    return fma.schedule(Problem(context, frame))
