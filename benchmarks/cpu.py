"""Time the memory-bound workloads and a matmul on the CPU, in f32, beside NumPy, numexpr and JAX.

Every contender allocates its results, and the best of several calls counts.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import refuse
from benchmarks.cases import Case
from benchmarks.results import geometric_mean, ratio, row
from benchmarks.workloads import MEMORY_BOUND, WORKLOADS

CALLS = 7
TOLERANCE = 1e-3  # as a share of the largest result: NumPy adds columns one by one, in f32

# The main input is about 64 MB, which is past the caches of a desktop.
SIZES = {
    "bias_gelu": (2048, 8192),
    "swiglu": (2048, 5504),
    "rope": (2, 2048, 32, 128),
    "instance_norm_bwd": (2, 4, 128),
    "expand_siblings": (2**21,),
    "transpose_add": (4096, 4096),
    "adam": (2**23,),
    "pad_odd": (2047, 8191),
    "row_sum": (2048, 8192),
    "column_sum": (4096, 4096),
    "sum_of_squares": (2**24,),
    "argmax": (320, 50257),
    "layer_norm": (4096, 4096),
    "add_rms_norm": (2048, 8192),
    "head_rms_norm": (2**17, 128),
    "masked_softmax": (16, 1024),
    "wide_softmax": (128, 131072),
    "cross_entropy": (128, 128256),
    "group_norm": (2, 512, 128),
    "group_norm_nhwc_silu": (8, 64, 512),
    "batch_norm_relu": (20, 256, 56),
    "layer_norm_bwd": (4096, 4096),
    "matmul": (2048, 2048, 2048),
}


def numexpr_forms() -> dict[str, Callable[..., Any]]:
    """numexpr takes one expression at a time, which these workloads are."""
    import numexpr

    def evaluate(formula: str, **values: Any) -> Any:
        return numexpr.evaluate(formula, {k: np.float32(v) for k, v in values.items()})

    gelu = "h * (x + b) * (1 + tanh(c * ((x + b) + d * (x + b) ** 3)))"
    constants = {"h": 0.5, "c": math.sqrt(2 / math.pi), "d": 0.044715}
    return {
        "bias_gelu": lambda x, b: evaluate(gelu, x=x, b=b, **constants),
        "swiglu": lambda x: evaluate(
            "g / (1 + exp(-g)) * v", g=x[:, : x.shape[1] // 2], v=x[:, x.shape[1] // 2 :]
        ),
        "transpose_add": lambda x, y: evaluate("y + t", y=y, t=x.T),
        "row_sum": lambda x: evaluate("sum(x, 1)", x=x),
        "column_sum": lambda x: evaluate("sum(x, 0)", x=x),
    }


def in_f32(name: str) -> Case:
    workload = WORKLOADS[name]
    operands = workload.inputs(*SIZES[name])
    wide = (replace(x, dtype="float32") if "float" in x.dtype else x for x in operands)
    return Case(name, workload.function, tuple(wide))


def contenders(case: Case, peers: list[str]) -> dict[str, Callable[[], Any]]:
    arrays = case.arrays()
    calls = {
        "refuse": partial(refuse.jit(case.function, device="cpu"), *arrays),
        "numpy": partial(case.function, *arrays),
    }
    if "numexpr" in peers and (form := numexpr_forms().get(case.name)):
        calls["numexpr"] = partial(form, *arrays)
    if "jax" in peers:
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax

        from benchmarks import jax_forms

        unexpanded = (x[tuple(slice(None if s else 1) for s in x.strides)] for x in arrays)
        jitted, held = jax.jit(getattr(jax_forms, case.name)), list(map(jax.device_put, unexpanded))
        calls["jax"] = partial(lambda: jax.block_until_ready(jitted(*held)))
    return dict(calls)


def agree(actual: Any, expected: Any) -> bool:
    got, want = (x if isinstance(x, tuple | list) else [x] for x in (actual, expected))
    pairs = ((np.ravel(a), np.ravel(b)) for a, b in zip(got, want, strict=True))
    return all(np.abs(a - b).max() <= TOLERANCE * np.abs(b).max() for a, b in pairs)


def milliseconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SIZES, default=list(SIZES))
    peers = ["numexpr", "jax"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    options = parser.parse_args()

    columns = ["refuse", "numpy", *options.peers]
    print(row("milliseconds", *columns, "vs NumPy"))
    speed_ups = {}
    for name in options.workloads:
        calls = contenders(in_f32(name), options.peers)
        expected = calls["numpy"]()
        if wrong := [who for who, call in calls.items() if not agree(call(), expected)]:
            print(f"{name}: {', '.join(wrong)} differs from NumPy", file=sys.stderr)
            return 1
        times = {who: milliseconds(call) for who, call in calls.items()}
        speed_ups[name] = times["numpy"] / times["refuse"]
        cells = (times.get(who, math.nan) for who in columns)
        print(row(name, *cells, ratio(speed_ups[name])), flush=True)
    if bound := [speed_up for name, speed_up in speed_ups.items() if name in MEMORY_BOUND]:
        mean, worst = ratio(geometric_mean(bound)), ratio(min(bound))
        print(f"\nMemory-bound, against NumPy: geometric mean {mean}, worst {worst}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
