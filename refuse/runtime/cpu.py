"""Loading object code into this process, and running its blocks on the cores."""

import ctypes
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any, NamedTuple

from refuse.concurrency import LLVM_LOCK, submit
from refuse.kernel import Kernel
from refuse.kernel.emitter import Launch, argument_format
from refuse.llvm import native

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
PARALLEL_BYTES = 1 << 19  # per thread: less would take it longer to wake than to work
PORTION_SECONDS = 0.1  # the longest that Ctrl-C should wait
GROWTH = 64  # from a quick portion of blocks to the next

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int32, ctypes.c_int32)
_libraries = itertools.count()


class _Library(NamedTuple):
    tracker: Any

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # llvmlite does not notice, if it was first used by an `atexit` hook
            self.tracker.detach()


def load(kernel: Kernel, code: bytes) -> Launch:
    with LLVM_LOCK:
        builder = native.binding().JITLibraryBuilder().add_object_img(code)
        builder.add_current_process().export_symbol("kernel")
        library = builder.link(_jit(), f"kernel{next(_libraries)}")
    entry, pack = _Entry(library["kernel"]), argument_format(kernel).pack

    def launch(kernel: Kernel, arguments: Sequence[Any], stream: int) -> None:
        packed, grid = pack(*arguments), kernel.grid
        threads = min(CORES, grid, kernel.nbytes // PARALLEL_BYTES)
        if threads <= 1:
            _in_portions(entry, packed, lambda: False, 0, grid)
            return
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

    launch.keeps_code_alive = _Library(library)  # type: ignore[attr-defined]
    return launch


def _in_portions(entry: Any, packed: bytes, stop: Callable[[], bool], start: int, end: int) -> None:
    """Run some blocks, coming back to Python now and then: it sees Ctrl-C only there."""
    count = 1
    while start < end and not stop():
        began, last = time.perf_counter(), min(start + count, end)
        entry(packed, start, last)
        start = last
        if time.perf_counter() - began < PORTION_SECONDS / GROWTH:
            count *= GROWTH


@cache
def _jit() -> Any:
    return native.binding().create_lljit_compiler(use_jit_link=True)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, CORES - 1), "refuse")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of the pool's threads
