"""The `cuda` back end's translation: kernel IR to PTX text. It needs no GPU."""

from functools import cache
from typing import Any

from refuse.concurrency import LLVM_LOCK
from refuse.emit_ptx.tensor import TensorLowering
from refuse.kernel import Kernel, Target
from refuse.llvm import native

ENTRY = "refuse_"  # starts every kernel's symbol, so that none collides with a word of PTX

# The oldest PTX that knows each architecture and all that we use on it, so old drivers load it.
_ISA = {75: 65, 80: 71, 86: 71, 87: 74, 89: 78, 90: 80, 100: 86}


def to_llvm(kernel: Kernel, target: Target) -> str:
    return TensorLowering(kernel, target).text(ENTRY + kernel.name)


def to_ptx(kernel: Kernel, target: Target) -> str:
    text = to_llvm(kernel, target)
    with LLVM_LOCK:
        machine = _machine(target.arch, _ISA.get(target.capability, 87))
        return machine.emit_assembly(native.parse(text, machine))


@cache
def _machine(arch: str, isa: int) -> Any:
    """No optimiser runs before this: it would take a third of the time and leave ptxas no less."""
    nvptx = native.binding().Target.from_triple("nvptx64-nvidia-cuda")
    return nvptx.create_target_machine(cpu=arch, features=f"+ptx{isa}", opt=2)
