"""An emitter that runs a GPU kernel's own LLVM IR on the host, to see what it would touch.

The simulator runs kernel IR, and so cannot see a fault in the way from there to an address. Here
each inline PTX instruction gives zeros, and those that touch global memory first check their
address. No memory lies behind the buffers, so they may be of any size.
"""

import ctypes
import itertools
import math
import re

import numpy as np

from refuse import emit_cpu, emit_ptx
from refuse.concurrency import LLVM_LOCK
from refuse.jitting.kernels import emit_all
from refuse.kernel import tensor
from refuse.kernel.emitter import NOT_COMPILED, argument_format
from refuse.llvm import native
from refuse.runtime import cpu
from refuse.runtime.devices import launcher

SPACING = 56  # buffer k has its element 0 in the middle of the 2**56 bytes from k * 2**56
MOST_CHECKS = 2_000_000  # accesses of one launch

_ASSEMBLY = re.compile(r'(%\w+ = )?call (.*?) asm (?:sideeffect )?"(.*?)", "(.*?)"\((.*)\) .*')
_ACCESS = re.compile(r"(?:@\$(\d+) )?(?:ld|st)\.global.*?\[\$(\d+)\+(\d+)\]")
_COPY = re.compile(r"cp\.async\.c[ag]\.shared\.global")

# @limits holds each buffer's first address and its end. @stray is the last address outside them.
_HARNESS = """
@tid = internal global i32 0
@ctaid = internal global i32 0
@limits = internal global ptr null
@stray = internal global i64 0
@count = internal global i64 0

define internal void @check(i64 %address, i1 %wanted) noinline {{
  %table = load ptr, ptr @limits
  %buffer = lshr i64 %address, {spacing}
  %first_at = getelementptr [2 x i64], ptr %table, i64 %buffer, i64 0
  %end_at = getelementptr [2 x i64], ptr %table, i64 %buffer, i64 1
  %first = load i64, ptr %first_at
  %end = load i64, ptr %end_at
  %below = icmp ult i64 %address, %first
  %above = icmp uge i64 %address, %end
  %outside = or i1 %below, %above
  %strays = select i1 %wanted, i1 %outside, i1 false
  %old = load i64, ptr @stray
  %new = select i1 %strays, i64 %address, i64 %old
  store i64 %new, ptr @stray
  %count = load i64, ptr @count
  %more = add i64 %count, 1
  store i64 %more, ptr @count
  ret void
}}

define i64 @run(ptr %arguments, ptr %limits, i32 %block, ptr %checks) {{
entry:
  {loads}
  store ptr %limits, ptr @limits
  store i64 0, ptr @count
  store i64 0, ptr @stray
  store i32 %block, ptr @ctaid
  br label %loop
loop:
  %thread = phi i32 [0, %entry], [%next, %loop]
  store i32 %thread, ptr @tid
  call void @kernel({passed})
  %next = add i32 %thread, 1
  %again = icmp slt i32 %next, {threads}
  br i1 %again, label %loop, label %done
done:
  %count = load i64, ptr @count
  store i64 %count, ptr %checks
  %stray = load i64, ptr @stray
  ret i64 %stray
}}
"""


def _on_the_host(call):
    result, kind, text, constraints, operands = call.groups()
    operands = [None] * constraints.count("=") + operands.split(", ")
    lines = []
    if access := _ACCESS.search(text):
        mask, address, offset = access.groups()
        at, wanted = f"%at{call.start()}", operands[int(mask)] if mask else "i1 true"
        lines += [f"{at} = add {operands[int(address)]}, {offset}"]
        lines += [f"call void @check(i64 {at}, {wanted})"]
    elif _COPY.search(text):
        size, wanted = operands[2] if len(operands) > 2 else "i32 1", f"%wanted{call.start()}"
        lines += [f"{wanted} = icmp ne {size}, 0", f"call void @check({operands[1]}, i1 {wanted})"]
    if result:
        lines += [f"{result}freeze {kind} zeroinitializer"]
    return "\n  ".join(lines)


def host_version(kernel, target):
    text = _ASSEMBLY.sub(_on_the_host, emit_ptx.to_llvm(kernel, target))
    text = re.sub(r"declare .*@llvm\.nvvm.*|@shared = .*", "", text)
    text = re.sub(r"call i32 @llvm\.nvvm\.read\S+\.(\w+)\.x\(\)", r"load i32, ptr @\1", text)
    text = text.replace("ptrtoint ptr addrspace(3) @shared to i32", "freeze i32 0")
    text = re.sub(r"ptrtoint ptr %m\d+ to i64", "freeze i64 0", text)
    header = re.search(r"define ptx_kernel void @\w+\((.*)\) .*\{", text)
    parameters = [x for x in header[1].split(", ") if "byval" not in x]
    text = text.replace(header[0], f"define internal void @kernel({', '.join(parameters)}) {{")
    loads = []
    for k, (kind, name) in enumerate(map(str.split, parameters)):
        loads += [f"%slot{k} = getelementptr i64, ptr %arguments, i32 {k}"]
        loads += [f"{name} = load {kind}, ptr %slot{k}, align 1"]
    threads = tensor.consumers(kernel.block) if kernel.maps else kernel.block
    return text + _HARNESS.format(
        spacing=SPACING, loads="\n  ".join(loads), passed=", ".join(parameters), threads=threads
    )


def _scattered(grid):
    """The blocks, from the last, in an order that soon samples them all."""
    step = next(n for n in itertools.count(grid * 5 // 13 + 1) if math.gcd(n, grid) == 1)
    return ((grid - 1 + k * step) % grid for k in range(min(grid, 20_000)))


class AddressChecker:
    """Like any emitter, it gets kernels whose sizes have become parameters."""

    version = NOT_COMPILED

    def __init__(self, target):
        self.target, self.checks = target, 0

    def translate(self, kernel):
        with LLVM_LOCK:
            module = native.parse(host_version(kernel, self.target), emit_cpu._machine())
            native.optimise(module, emit_cpu._machine())
            return emit_cpu._machine().emit_object(module)

    def load(self, kernel, code):
        with LLVM_LOCK:
            builder = native.binding().JITLibraryBuilder().add_object_img(code)
            builder.add_current_process().export_symbol("run")
            library = builder.link(cpu._jit(), f"check{next(cpu._libraries)}")
        pointer, pack = ctypes.c_void_p, argument_format(kernel).pack
        signature = ctypes.CFUNCTYPE(ctypes.c_uint64, pointer, pointer, ctypes.c_int32, pointer)

        def launch(sizes, arguments, stream):
            limits, checks = np.zeros((256, 2), np.uint64), ctypes.c_int64()
            for k, (buffer, address) in enumerate(zip(sizes.buffers, arguments, strict=False)):
                first = address + buffer.span.start * buffer.dtype.itemsize
                limits[k] = first - first % 16, first + buffer.nbytes  # a vector may hang over
            run, packed = signature(library["run"]), pack(*arguments)
            table, before = limits.ctypes.data, self.checks
            for block in _scattered(sizes.grid):
                if stray := run(packed, table, block, ctypes.byref(checks)):
                    buffer, start = sizes.buffers[stray >> SPACING], arguments[stray >> SPACING]
                    at = (stray - start) // buffer.dtype.itemsize
                    raise AssertionError(f"a kernel touches {buffer.name}[{at}] of {buffer.span}")
                self.checks += checks.value
                if self.checks - before > MOST_CHECKS:
                    break

        return launch

    def check(self, schedule):
        for each, (code, sizes, constants, *_) in zip(
            schedule.kernels, emit_all(self, True, schedule.kernels), strict=True
        ):
            addresses = [
                (2 * k + 1 << SPACING - 1) + buffer.misalignment * buffer.dtype.itemsize
                for k, buffer in enumerate(sizes.buffers)
            ]
            launcher(code, self.load)(sizes, [*addresses, *[0] * len(each.scalars), *constants], 0)
