"""Long runs, threads and interruptions."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refuse
from refuse import nn
from refuse.dtypes import F32
from refuse.jitting import plans
from refuse.runtime import call
from tests.support import assert_same, examples

X = np.random.default_rng(0).standard_normal((4096, 24)).astype(F32)


def blocks_gained(action):
    """How many more blocks of memory Python holds afterwards, outside caches that have a limit."""

    def held():
        for module in [x for name, x in sys.modules.items() if name.startswith("refuse.")]:
            for x in vars(module).values():
                if hasattr(x, "cache_clear") and x.cache_info().maxsize:
                    x.cache_clear()
        # Python's own cache of attribute lookups keeps up to 4,096 names alive.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        gc.collect()
        return sys.getallocatedblocks()

    before = held()
    action()
    return held() - before


def test_memory_stays_flat_over_many_calls():
    fused, x = refuse.jit(lambda x, rate: x * rate), X[:4]

    def calls(count):
        for k in range(count):
            fused(x, k / 2)

    calls(10)
    assert blocks_gained(lambda: calls(100_000)) < 200


def test_memory_stays_flat_over_many_shapes(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 16)
    fused, count = refuse.jit(lambda x: x - x.max(-1, keepdims=True)), examples(200)

    def shapes(start):
        for rows in range(start, start + count):
            x = np.broadcast_to(X[0], (rows, 24))
            assert fused(x)[-1, 0] == X[0, 0] - X[0].max()

    shapes(1100)
    assert blocks_gained(lambda: shapes(1100 + count)) < count


def test_plans_share_what_they_capture(cu):
    table = X[:512]
    fused = refuse.jit(lambda rows: np.asarray(table, like=rows)[rows], device="cuda")
    for count in range(1, 6):
        assert_same(fused(np.arange(count)), table[:count])
    assert cu.gpus[0].used_bytes == table.nbytes
    del fused
    gc.collect()
    assert not any(key[1] == table.shape for key in call._constants)


def test_threads_share_one_function(device):
    def fn(x, scale):
        return nn.softmax(x * scale).cumsum(0)

    fused, start = refuse.jit(fn, device=device), threading.Barrier(6)

    def work(k):
        start.wait()
        for repeat in range(examples(10)):
            x, scale = X[64 * k : 64 * k + 8 + 8 * (repeat % 2)], 1 + k + repeat / 16
            assert_same(fused(x, scale), fn(x, scale), atol=1e-6)

    before, interval = refuse.cache_info().traces, sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
    assert refuse.cache_info().traces == before + 2


def interrupt(action, step):
    """Press Ctrl-C as our `step`th function starts, if there is one. Returns how many started."""
    count = 0

    def watch(frame, event, argument):
        nonlocal count
        # A generator may be running only to be closed, and Python drops what is raised then.
        is_generator = frame.f_code.co_flags & 0x20
        if frame.f_globals.get("__name__", "").startswith("refuse") and not is_generator:
            count += 1
            if count == step:
                raise KeyboardInterrupt

    gc.collect()
    sys.settrace(watch)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ctrl_c_during_a_compile_leaves_it_usable(device):
    def make(k):  # each has kernels that were never compiled
        def fn(x):
            return (x.view(np.int32) >> 20 ^ k).cumsum(0).max(1) ^ k

        return fn, refuse.jit(fn, device=device)

    x, tries = X[:16], examples(10)
    make(1)[1](x)
    steps = interrupt(lambda: make(2)[1](x), -1)
    for k in range(tries):
        fn, fused = make(3 + k)
        with pytest.raises(KeyboardInterrupt):
            interrupt(lambda fused=fused: fused(x), 1 + steps * k // tries)
        with ThreadPoolExecutor(1) as another_thread:  # which would hang on a lock left held
            assert_same(another_thread.submit(fused, x).result(), fn(x))
        assert_same(fused(x), fn(x))
