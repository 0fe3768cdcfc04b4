"""The matmul scheduler: picks the fastest main loop that the operands and the device allow."""

from refuse.fusion.placement import Frame
from refuse.passes.matmul_operands import tensor_type
from refuse.sched.matmul import blas, fma, mma, wgmma
from refuse.sched.matmul.problem import Problem
from refuse.sched.view import Context, Step


def schedule(context: Context, frame: Frame) -> list[Step]:
    target = context.target
    if not target.is_gpu:
        return blas.schedule(context, frame)
    problem = Problem(context, frame)
    stored = [operand.stored for operand in problem.operands]
    dtype = tensor_type(problem.products[0].dtype, stored, context.storage.graph.tf32)
    if dtype is None:
        names = " by ".join(dict.fromkeys(map(str, stored)))
        loops, reason = ["fma"], f"tensor cores cannot multiply {names} in full precision"
    elif target.capability < 80:
        loops, reason = ["fma"], f"{target.arch} lacks the tensor cores that we use"
    elif obstacle := wgmma.obstacle(problem, dtype):
        loops, reason = ["mma", "fma"], obstacle
    else:
        loops, reason = ["wgmma", "mma", "fma"], "the copy engine can address every operand"
    loop = context.decide("main loop", loops[0], reason, loops)
    if loop == "fma" or dtype is None:
        return fma.schedule(problem)
    return (wgmma if loop == "wgmma" else mma).schedule(problem, dtype)
