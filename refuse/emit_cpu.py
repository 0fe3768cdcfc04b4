"""The `cpu` back end: a block is one run of the kernel's body, and cores share the blocks."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any

from refuse.concurrency import LLVM_LOCK, submit
from refuse.dtypes import BOOL, F16, I32, I64, U8, DType
from refuse.errors import UnsupportedError
from refuse.kernel import Buffer, Kernel
from refuse.kernel import statements as st
from refuse.kernel.emitter import Launch, argument_format
from refuse.kernel.target import host
from refuse.llvm import native, scalar
from refuse.llvm.builder import Machine, Value, Variable, type_name
from refuse.llvm.lower import Lowering

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
PARALLEL_BYTES = 1 << 19  # per thread: less would take it longer to wake than to work
PORTION_SECONDS = 0.1  # the longest that Ctrl-C should wait
GROWTH = 64  # from a quick portion of blocks to the next

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int32, ctypes.c_int32)
_libraries = itertools.count()


class CpuEmitter:
    def __init__(self) -> None:
        self.target = host(CORES)

    @property
    def version(self) -> str | None:
        return f"{native.VERSION} {_features()}"

    def translate(self, kernel: Kernel) -> bytes:
        if sys.platform == "win32":  # llvmlite has no JITLink there
            hint = 'use WSL, or device="sim" or "cuda"'
            raise UnsupportedError("refuse cannot compile for the CPU on Windows", hint=hint)
        text = to_llvm(kernel)
        with LLVM_LOCK:
            module = native.parse(text, _machine())
            native.optimise(module, _machine())
            return _machine().emit_object(module)

    def load(self, kernel: Kernel, code: bytes) -> Launch:
        with LLVM_LOCK:
            builder = native.binding().JITLibraryBuilder().add_object_img(code)
            builder.add_current_process().export_symbol("kernel")
            library = builder.link(_jit(), f"kernel{next(_libraries)}")
        entry, pack = _Entry(library["kernel"]), argument_format(kernel).pack

        def launch(kernel: Kernel, arguments: Sequence[Any], stream: int) -> None:
            packed, grid = pack(*arguments), kernel.grid
            threads = min(CORES, grid, kernel.nbytes // PARALLEL_BYTES)
            if threads <= 1:
                return _in_portions(entry, packed, lambda: False, 0, grid)
            ends = [grid * k // threads for k in range(threads + 1)]
            others, stop = [], threading.Event()
            share = partial(_in_portions, entry, packed, stop.is_set)
            try:
                for k in range(1, threads):
                    others.append(submit(_pool(), share, *ends[k : k + 2]))
                share(0, ends[1])
                wait(others)
            finally:  # after Ctrl-C, the arrays must outlive the portions that are under way
                stop.set()
                wait(others)
            return None

        launch.keeps_code_alive = library  # type: ignore[attr-defined]
        return launch


def _in_portions(entry: Any, packed: bytes, stop: Callable[[], bool], start: int, end: int) -> None:
    """Run some blocks, coming back to Python now and then: it sees Ctrl-C only there."""
    count = 1
    while start < end and not stop():
        began, last = time.perf_counter(), min(start + count, end)
        entry(packed, start, last)
        is_quick = time.perf_counter() - began < PORTION_SECONDS / GROWTH
        start, count = last, count * GROWTH if is_quick else count


def to_llvm(kernel: Kernel) -> str:
    return _CpuLowering(kernel).text()


class _Host(Machine):
    def has_conversion(self, half: DType) -> bool:
        return half == F16 and ("+f16c" in _features() or "+neon" in _features())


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
        self.scratch = code.allocate("[64 x i64]")  # masked accesses go here, which needs no branch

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
def _features() -> str:
    return f"{native.binding().get_host_cpu_features().flatten()}"


@cache
def _machine() -> Any:
    llvm = native.binding()
    processor = llvm.Target.from_triple(llvm.get_process_triple())
    return processor.create_target_machine(
        llvm.get_host_cpu_name(), _features(), opt=2, reloc="pic", codemodel="small"
    )


@cache
def _jit() -> Any:
    return native.binding().create_lljit_compiler(use_jit_link=True)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, CORES - 1), "refuse")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of the pool's threads
