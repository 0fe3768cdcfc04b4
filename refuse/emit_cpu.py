"""The `cpu` back end's translation: kernel IR to object code. A block is one run of the body."""

import sys
from functools import cache
from typing import Any

from refuse.concurrency import LLVM_LOCK
from refuse.dtypes import BOOL, F16, I32, I64, U8, DType
from refuse.errors import UnsupportedError
from refuse.kernel import Buffer, Kernel, statements as st
from refuse.llvm import native, scalar
from refuse.llvm.builder import Value, Variable, type_name
from refuse.llvm.lower import Lowering
from refuse.maths.values import Machine


def to_object(kernel: Kernel) -> bytes:
    if sys.platform == "win32":  # llvmlite has no JITLink there
        hint = 'use WSL, or device="sim" or "cuda"'
        raise UnsupportedError("refuse cannot compile for the CPU on Windows", hint=hint)
    text = to_llvm(kernel)
    with LLVM_LOCK:
        module = native.parse(text, _machine())
        native.optimise(module, _machine())
        return _machine().emit_object(module)


def to_llvm(kernel: Kernel) -> str:
    return _CpuLowering(kernel).text()


class _Host(Machine):
    def has_conversion(self, half: DType) -> bool:
        return half == F16 and ("+f16c" in features() or "+neon" in features())


class _CpuLowering(Lowering):
    """`kernel(arguments, start, stop)` runs a range of blocks. Each argument has 8 bytes."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, _Host())
        code = self.code
        count = len(kernel.buffers) + len(kernel.scalars)
        slots = (code.let(f"getelementptr i64, ptr %arguments, i32 {k}") for k in range(count))
        self.pointers: dict[Buffer, str] = {}
        for buffer in kernel.buffers:
            self.pointers[buffer] = code.let(f"load ptr, ptr {next(slots)}, align 1")
        for value in kernel.scalars:
            dtype = U8 if value.dtype == BOOL else value.dtype
            passed = code.value(f"load {type_name(dtype)}, ptr {next(slots)}, align 1", dtype)
            self.values[value] = scalar.apply("cast", [passed], value.dtype)
        # Masked accesses go here, which needs no branch.
        accesses = (x for x in st.walk(kernel.body) if isinstance(x, st.Load | st.Store))
        lanes = ((x.result if isinstance(x, st.Load) else x.value).lanes for x in accesses)
        self.scratch = code.allocate(f"[{max(lanes, default=1)} x i64]")

    def text(self) -> str:
        start, stop = (Value(self.code, name, I32) for name in ("%start", "%stop"))
        with self.code.loop(stop, start) as self.block_number:
            self.block(self.kernel.body)
        self.code.emit("ret void")
        parameters = "ptr noalias readonly %arguments, i32 %start, i32 %stop"
        self.code.finish("kernel", f"void @kernel({parameters}) nounwind")
        return str(self.module)

    def coordinate(self, name: str) -> Value:
        return self.block_number if name == "block" else self.code.int32(0)

    def effect(self, statement: st.Statement) -> None:
        match statement:
            case st.Load(result, buffer, index, mask):
                at, wanted = self.value(index), self.optional(mask)
                self.values[result] = self.load(buffer, at, result.lanes, wanted)
            case st.Store(buffer, index, value, mask):
                self.store(buffer, self.value(index), self.value(value), self.optional(mask))
            case _:
                raise AssertionError(statement)

    def pointer(self, buffer: Buffer, index: Value, mask: Value | None) -> str:
        code, start, index = self.code, self.pointers[buffer], scalar.apply("cast", [index], I64)
        pointer = code.let(f"getelementptr {type_name(buffer.dtype)}, ptr {start}, {index}")
        if mask is None:
            return pointer
        return code.let(f"select {mask}, ptr {pointer}, ptr {self.scratch}")

    def load(self, buffer: Buffer, index: Value, lanes: int, mask: Value | None) -> Value:
        code, dtype = self.code, buffer.dtype
        if index.lanes > 1:
            singles = (self.load(buffer, index.lane(k), 1, _lane(mask, k)) for k in range(lanes))
            return code.vector(list(singles))
        if mask is None or mask.lanes == 1:
            pointer, kind = self.pointer(buffer, index, mask), type_name(dtype, lanes)
            return code.value(f"load {kind}, ptr {pointer}, align 1", dtype, lanes)
        result = Variable(self.load(buffer, index, lanes, self.every(mask)))
        with code.when(~self.every(mask)):
            result.set(self.load(buffer, self.each(index, lanes), lanes, mask))
        return result.get()

    def store(self, buffer: Buffer, index: Value, value: Value, mask: Value | None) -> None:
        if index.lanes > 1:
            for k in range(index.lanes):
                self.store(buffer, index.lane(k), value.lane(k), _lane(mask, k))
        elif mask is None or mask.lanes == 1:
            self.code.emit(f"store {value}, ptr {self.pointer(buffer, index, mask)}, align 1")
        else:
            self.store(buffer, index, value, self.every(mask))
            with self.code.when(~self.every(mask)):
                self.store(buffer, self.each(index, value.lanes), value, mask)

    def every(self, mask: Value) -> Value:
        return self.code.call(f"llvm.vector.reduce.and.v{mask.lanes}i1", BOOL, 1, mask)

    def each(self, first: Value, lanes: int) -> Value:
        return self.code.vector([first + k for k in range(lanes)])


def _lane(mask: Value | None, k: int) -> Value | None:
    return None if mask is None else mask.lane(k)


@cache
def features() -> str:
    return f"{native.binding().get_host_cpu_features().flatten()}"


@cache
def _machine() -> Any:
    llvm = native.binding()
    processor = llvm.Target.from_triple(llvm.get_process_triple())
    return processor.create_target_machine(
        llvm.get_host_cpu_name(), features(), opt=2, reloc="pic", codemodel="small"
    )
