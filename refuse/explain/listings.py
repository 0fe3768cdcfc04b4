"""A kernel in the languages that it passes through on its way to the device."""

from refuse import emit_cpu, emit_ptx
from refuse.kernel import Kernel, Target


def llvm(kernel: Kernel, target: Target) -> str:
    return emit_cpu.to_llvm(kernel) if target.is_serial else emit_ptx.to_llvm(kernel, target)


def ptx(kernel: Kernel, target: Target) -> str:
    return emit_ptx.to_ptx(kernel, target)
