"""The `cuda` back end's translation: kernel IR to PTX text. It needs no GPU."""

import re
from functools import cache
from typing import Any

from refuse.concurrency import LLVM_LOCK
from refuse.emit_ptx.tensor import TensorLowering
from refuse.kernel import Kernel, Target
from refuse.kernel.emitter import ENTRY
from refuse.llvm import native

# The oldest PTX that knows each architecture and all that we use on it, so old drivers load it.
_ISA = {75: 65, 80: 71, 86: 71, 87: 74, 89: 78, 90: 80, 100: 86}

# LLVM packs pairs of 16-bit integers on Hopper, even in index arithmetic. If only the upper half of
# such a sum is used, ptxas 12.4 and 13.0 drop the constant that is added. So we undo the packing.
_PACKED = re.compile(r"(?m)^\s*(add|sub|min|max)\.([su]16)x2\s+(%\w+), (%\w+), (%\w+);")
_UNPACKED = (
    r"\t{ .reg .b16 a<2>, b<2>; mov.b32 {a0, a1}, \4; mov.b32 {b0, b1}, \5;"
    r" \1.\2 a0, a0, b0; \1.\2 a1, a1, b1; mov.b32 \3, {a0, a1}; }"
)


def to_llvm(kernel: Kernel, target: Target) -> str:
    return TensorLowering(kernel, target).text(ENTRY + kernel.name)


def to_ptx(kernel: Kernel, target: Target) -> str:
    text = to_llvm(kernel, target)
    with LLVM_LOCK:
        machine = _machine(target.arch, _ISA.get(target.has.compute_capability, 87))
        ptx = machine.emit_assembly(native.parse(text, machine))
    return _PACKED.sub(_UNPACKED, ptx) if "16x2" in ptx else ptx


@cache
def _machine(arch: str, isa: int) -> Any:
    """No optimiser runs before this: it would take a third of the time and leave ptxas no less."""
    nvptx = native.binding().Target.from_triple("nvptx64-nvidia-cuda")
    return nvptx.create_target_machine(cpu=arch, features=f"+ptx{isa}", opt=2)
