"""What a user waits for: the import, the first call, a warm call and a new shape.

Each contender has a process of its own, with empty caches. They take turns, and all times are by
the host's clock.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import refuse
from benchmarks.results import row
from benchmarks.workloads import GROUPS, WORKLOADS

CACHES = ("REFUSE_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
SHAPES = 200
PATIENCE = 3.0  # seconds, after which a contender that compiles for every shape may stop

Figures = Iterator[tuple[str, float]]


# NumPy, PyTorch and JAX all understand these.


def centre(x: Any) -> Any:
    return x - x.mean(-1, keepdims=True)


def norm(x: Any, w: Any, b: Any) -> Any:
    return x * ((x * x).mean(-1, keepdims=True) + 1e-5) ** -0.5 * w + b


def eight_scans(x: Any) -> Any:
    for k in range(8):
        x = x.cumsum(k % 2) / 8
    return x


def product(a: Any, b: Any) -> Any:
    return a @ b


def softmax(x: Any) -> Any:
    return x.softmax(-1) if hasattr(x, "softmax") else refuse.nn.softmax(x, -1)


class Contender:
    def __init__(self, name: str, device: str) -> None:
        import torch

        self.name, self.device, self.torch = name, device, torch
        self.jax: Any = __import__("jax") if name == "xla" else None
        self.jit = self.jax.jit if self.jax else refuse.jit if name == "refuse" else torch.compile
        self.wait(self.adopt([self.random(8)]))

    def random(self, *shape: int, dtype: str = "float32") -> Any:
        return self.torch.randn(shape, device=self.device, dtype=getattr(self.torch, dtype))

    def adopt(self, tensors: Sequence[Any]) -> Sequence[Any]:
        self.wait(())
        return [self.jax.numpy.from_dlpack(x.clone()) for x in tensors] if self.jax else tensors

    def wait(self, results: Any) -> None:
        if self.jax:
            self.jax.block_until_ready(results)
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def check(self, results: Sequence[Any], expected: Sequence[Any]) -> None:
        for result, want in zip(results, expected, strict=True):
            got, want = self.torch.from_dlpack(result).double(), want.double()
            if not (got - want).norm() <= 0.03 * want.norm():
                raise AssertionError(f"{self.name} gave a wrong result")

    def once(self, fn: Callable[..., Any], fused: Callable[..., Any], *tensors: Any) -> float:
        """Seconds until the result is ready. It is then checked."""
        args, start = self.adopt(tensors), time.perf_counter()
        self.wait(result := fused(*args))
        seconds = time.perf_counter() - start
        self.check([result], [fn(*tensors)])
        return seconds

    def repeatedly(self, fused: Callable[..., Any], *tensors: Any, calls: int) -> tuple[float, ...]:
        """Seconds per call, as the median of some bursts: to queue it, and to finish it."""
        args, times = self.adopt(tensors), []
        for _ in range(9):
            start = time.perf_counter()
            for _ in range(calls):
                result = fused(*args)
            queued = time.perf_counter()
            self.wait(result)
            times.append((queued - start, time.perf_counter() - start))
        return tuple(statistics.median(column) / calls for column in zip(*times, strict=True))


def importing(who: Contender, size: str) -> Figures:
    if who.name != "refuse":
        return
    program = "import numpy, time; t = time.time(); from refuse import jit; print(time.time() - t)"
    command = [sys.executable, "-c", program]
    with tempfile.TemporaryDirectory() as bytecode:  # as an installed package has
        settings = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        runs = (subprocess.check_output(command, env=settings) for _ in range(3))
        yield "import after NumPy, ms", 1e3 * min(map(float, runs))


def first_calls(who: Contender, size: str) -> Figures:
    from benchmarks import contenders

    def start_up(x: Any) -> Any:
        return x * 3 + 1

    yield "a process's first call, ms", 1e3 * who.once(start_up, who.jit(start_up), who.random(64))
    times = []
    for name in GROUPS["memory"]:
        case = WORKLOADS[name].case(size)
        tensors = case.tensors(who.device)
        call = contenders.CONTENDERS[who.name](case, tensors)
        who.wait(())
        start = time.perf_counter()
        who.wait(results := call())
        times.append(1e3 * (time.perf_counter() - start))
        who.check(results, contenders.reference(case, tensors))
        yield f"  {name}", times[-1]
    yield "first call, median ms", statistics.median(times)


def warm_calls(who: Contender, size: str) -> Figures:
    x, w, b = who.random(32, 256), who.random(256), who.random(256)
    cases: dict[str, Sequence[Any]] = {
        "1 array": (centre, x),
        "3 arrays": (norm, x, w, b),
        "8 kernels": (eight_scans, x),
    }
    for label, (fn, *tensors) in cases.items():
        fused = who.jit(fn)
        who.once(fn, fused, *tensors)
        yield f"warm call, {label}, us", 1e6 * who.repeatedly(fused, *tensors, calls=100)[0]


def changing_shapes(who: Contender, size: str) -> Figures:
    most, width = (16384, 4096) if size == "full" else (512, 64)
    sizes = random.Random(0).sample(range(1, most), SHAPES)
    w, matrix = who.random(width), who.random(width, width, dtype="float16") / 64
    sweeps: list[tuple[str, Callable[..., Any], list[int], Callable[[int], Sequence[Any]]]] = [
        ("norm", norm, sizes, lambda n: (who.random(n, width), w, w)),
        ("GEMM", product, sizes, lambda n: (who.random(n, width, dtype="float16"), matrix)),
        ("softmax", softmax, sorted(sizes), lambda n: (who.random(width, n),)),
    ]
    if who.name == "compile":
        who.torch.compiler.reset()
    for label, fn, order, operands in sweeps if who.name == "refuse" else sweeps[:1]:
        fused, compiles = who.jit(fn), refuse.cache_info().compiles
        who.once(fn, fused, *operands(most))
        _, alone = who.repeatedly(fused, *operands(most), calls=10)
        times: list[float] = []
        for n in order:
            times.append(who.once(fn, fused, *operands(n)))
            if len(times) >= 10 and who.name == "xla" and sum(times) > PATIENCE:
                break
        yield f"{label}: new shape, median ms", 1e3 * statistics.median(times)
        yield f"{label}: new shape, mean ms", 1e3 * statistics.mean(times)
        if who.name == "refuse":
            yield f"{label}: kernels compiled", refuse.cache_info().compiles - compiles
        who.once(fn, fused, *operands(most - 8))
        _, among_many = who.repeatedly(fused, *operands(most - 8), calls=10)
        yield f"{label}: speed kept, %", 100 * (alone / most) / (among_many / (most - 8))


PARTS = {"import": importing, "first": first_calls, "warm": warm_calls, "shapes": changing_shapes}
_contender: Contender


def _start(name: str, device: str, folder: str) -> None:
    global _contender
    os.environ.update({cache: f"{folder}/{name}-{cache}" for cache in CACHES})
    os.environ.update(JAX_ENABLE_COMPILATION_CACHE="false", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    _contender = Contender(name, device)


def _measure(part: str, size: str) -> dict[str, float]:
    return dict(PARTS[part](_contender, size))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    peers = ["compile", "xla"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    names, size = ["refuse", *options.peers], "full" if options.device == "cuda" else "small"

    with tempfile.TemporaryDirectory() as folder:
        children = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in names]
        pairs = zip(children, names, strict=True)
        for started in [child.submit(_start, x, options.device, folder) for child, x in pairs]:
            started.result()
        print(row("", *names))
        for part in options.parts:
            columns = [child.submit(_measure, part, size).result() for child in children]
            for label in columns[0]:
                print(row(label, *(column.get(label, "-") for column in columns)), flush=True)
        for child in children:
            child.shutdown()


if __name__ == "__main__":
    main()
