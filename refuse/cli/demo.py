"""A first look: fuse a layer norm on the GPU, or on the CPU if there is none."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import refuse
from refuse import driver

Array = NDArray[Any]

PLAYS_A_USER = True  # so reports name its lines
ROWS, WIDTH = 8192, 2048
TOLERANCE = 1e-4


def add_layer_norm(x: Array, residual: Array, weight: Array, bias: Array) -> Array:
    h = x + residual
    centred = h - h.mean(-1, keepdims=True)
    return centred / np.sqrt(h.var(-1, keepdims=True) + 1e-5) * weight + bias


def run() -> int:
    """Returns the exit status."""
    rng = np.random.default_rng(0)
    shapes = [(ROWS, WIDTH), (ROWS, WIDTH), (WIDTH,), (WIDTH,)]
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    args, on_gpu = _place(arrays)

    print(f"Fusing a residual sum and a layer norm, on {ROWS} rows of {WIDTH} float32 values.\n")
    fused = refuse.jit(add_layer_norm)
    plan = fused.plan(*args)
    print(plan.explain(), end="\n\n")

    result = fused(*args).numpy() if on_gpu else fused(*args)
    difference = np.abs(result - add_layer_norm(*arrays)).max()
    if not difference <= TOLERANCE:
        print(f"The result differs from NumPy's by {difference:.1e}. That is a bug in refuse.")
        return 1
    print(f"The result matches NumPy: the largest difference is {difference:.1e}.")

    numpy_time = _seconds_per_call(lambda: add_layer_norm(*arrays), on_gpu=False)
    fused_time = _seconds_per_call(lambda: fused(*args), on_gpu)
    speed = plan.min_bytes / fused_time / 1e9
    print(f"NumPy takes {numpy_time * 1e3:.1f} ms.")
    print(
        f"refuse takes {fused_time * 1e3:.3g} ms on the {'GPU' if on_gpu else 'CPU'} "
        f"({speed:,.0f} GB/s), and is {numpy_time / fused_time:,.1f} times as fast."
    )
    return 0


def _place(arrays: list[Array]) -> tuple[list[Any], bool]:
    """The arrays on the GPU if that can be done, and whether it could."""
    try:
        return [refuse.to_device(array) for array in arrays], True
    except refuse.RefuseError as error:
        reason = str(error).splitlines()[0]
        print(f"Using the CPU, as no GPU can be used: {reason}\n")
        return arrays, False


def _seconds_per_call(call: Callable[[], object], on_gpu: bool) -> float:
    """The best of a few rounds. GPU calls return at once, so many are queued before we wait."""
    calls = 100 if on_gpu else 1
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if on_gpu:
            driver.device(0).synchronize()
        times.append((time.perf_counter() - start) / calls)
    return min(times)
