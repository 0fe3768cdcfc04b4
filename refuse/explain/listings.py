"""A kernel in the languages that it passes through on its way to the device."""

from refuse import emit_cpu, emit_ptx
from refuse.kernel import Kernel, Target


def llvm(kernel: Kernel, target: Target) -> str:
    return emit_ptx.to_llvm(kernel, target) if target.is_gpu else emit_cpu.to_llvm(kernel)


def ptx(kernel: Kernel, target: Target) -> str:
    return emit_ptx.to_ptx(kernel, target)
