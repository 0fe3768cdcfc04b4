"""A first look: fuse a layer norm on a GPU, or on the CPU if there is none."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

import refuse
from refuse import emit_wgsl

Array = NDArray[Any]

PLAYS_A_USER = True  # so reports name its lines
ROWS, WIDTH = 8192, 2048
TOLERANCE = 1e-4


def add_layer_norm(x: Array, residual: Array, weight: Array, bias: Array) -> Array:
    h = x + residual
    centred = h - h.mean(-1, keepdims=True)
    return centred / np.sqrt(h.var(-1, keepdims=True) + 1e-5) * weight + bias


def run(device: str | None = None) -> int:
    """Returns the exit status."""
    rng = np.random.default_rng(0)
    shapes = [(ROWS, WIDTH), (ROWS, WIDTH), (WIDTH,), (WIDTH,)]
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    device = device or _best_device()
    args: list[Any] = arrays if device == "cpu" else [refuse.to_device(x, device) for x in arrays]
    where = {"cpu": "on the CPU", "webgpu": "in WebGPU"}.get(device, "on the GPU")

    print(f"Fusing a residual sum and a layer norm, on {ROWS} rows of {WIDTH} float32 values.\n")
    fused = refuse.jit(add_layer_norm)
    plan = fused.plan(*args)
    print(plan.explain(), end="\n\n")

    result = fused(*args) if device == "cpu" else fused(*args).numpy()
    difference = np.abs(result - add_layer_norm(*arrays)).max()
    if not difference <= TOLERANCE:
        print(f"The result differs from NumPy's by {difference:.1e}. That is a bug in refuse.")
        return 1
    print(f"The result matches NumPy: the largest difference is {difference:.1e}.")

    numpy_time = _seconds_per_call(lambda: add_layer_norm(*arrays), "cpu")
    fused_time = _seconds_per_call(lambda: fused(*args), device)
    speed = plan.min_bytes / fused_time / 1e9
    print(f"NumPy takes {numpy_time * 1e3:.1f} ms.")
    print(
        f"refuse takes {fused_time * 1e3:.3g} ms {where} "
        f"({speed:,.0f} GB/s), and is {numpy_time / fused_time:,.1f} times as fast."
    )
    return 0


def _best_device() -> str:
    """WebGPU counts only if it has a real GPU: its software adapters are slower than our own."""
    try:
        refuse.to_device(np.zeros(1))
        return "cuda"
    except refuse.RefuseError as error:
        reason = str(error).splitlines()[0]
    with suppress(refuse.RefuseError):
        if not emit_wgsl.default_emitter().device_memory.is_software:
            print(f"Using WebGPU, as CUDA cannot be used: {reason}\n")
            return "webgpu"
    print(f"Using the CPU, as no GPU can be used: {reason}\n")
    return "cpu"


def _seconds_per_call(call: Callable[[], object], device: str) -> float:
    """The best of a few rounds. GPU calls return at once, so many are queued before we wait."""
    marker = None if device == "cpu" else refuse.to_device(np.zeros(1, np.float32), device)

    def mean(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if marker is not None:
            marker.numpy()  # which waits for all earlier work
        return (time.perf_counter() - start) / calls

    first = mean(1)
    return min(first, *(mean(min(100, 1 + int(0.02 / first))) for _ in range(2)))
