"""What a user waits for: the import, the first call, a warm call, a new size and a file.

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
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import refuse
from benchmarks.cases import Case
from benchmarks.chains import cases_of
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


def attention(q: Any, keys: Any, values: Any) -> Any:
    weights = 2.718 ** (q @ keys.swapaxes(1, 2) / 8)
    return weights / weights.sum(-1, keepdims=True) @ values


def stack(x: Any, matrix: Any, *weights: Any) -> Any:
    for w, b in zip(weights[::2], weights[1::2], strict=True):
        x = norm(x, w, b) @ matrix
    return x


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


def first_call(who: Contender, case: Case) -> float:
    """In ms. The result is then checked."""
    from benchmarks import contenders

    tensors = case.tensors(who.device)
    call = contenders.CONTENDERS[who.name](case, tensors)
    who.wait(())
    start = time.perf_counter()
    who.wait(results := call())
    milliseconds = 1e3 * (time.perf_counter() - start)
    who.check(results, contenders.reference(case, tensors))
    return milliseconds


def first_calls(who: Contender, size: str) -> Figures:
    def start_up(x: Any) -> Any:
        return x * 3 + 1

    yield "a process's first call, ms", 1e3 * who.once(start_up, who.jit(start_up), who.random(64))
    times = {name: first_call(who, WORKLOADS[name].case(size)) for name in GROUPS["memory"]}
    yield from ((f"  {name}", milliseconds) for name, milliseconds in times.items())
    yield "first call, median ms", statistics.median(times.values())


def first_chains(who: Contender, size: str) -> Figures:
    if who.name == "refuse":
        for case in cases_of("eight", size):
            yield f"  {case.name}", first_call(who, case)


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


def sweep(
    who: Contender, fn: Callable[..., Any], fused: Callable[..., Any], calls: Iterable[Any]
) -> list[float]:
    """The host's time to queue each call. Its result is then checked."""
    times = []
    for tensors in calls:
        args = who.adopt(tensors)
        who.wait(())
        start = time.perf_counter()
        result = fused(*args)
        times.append(time.perf_counter() - start)
        who.wait(result)
        who.check([result], [fn(*tensors)])
        if len(times) >= 10 and who.name == "xla" and sum(times) > PATIENCE:
            break
    return times


def new_sizes(who: Contender, size: str) -> Figures:
    """Each function goes through the same sizes twice: the first time, they are new."""
    sizes = random.Random(0).sample(range(2, 512), SHAPES)
    w, matrix = who.random(256), who.random(256, 256, dtype="float16") / 16
    q, block = who.random(8, 1, 64), list(map(who.random, (256,) * 12))
    sweeps: dict[str, tuple[Callable[..., Any], Callable[[int], Sequence[Any]]]] = {
        "norm": (norm, lambda n: (who.random(n, 256), w, w)),
        "GEMM": (product, lambda n: (who.random(n, 256, dtype="float16"), matrix)),
        "decoding": (attention, lambda n: (q, who.random(8, n, 64), who.random(8, n, 64))),
        "12 kernels": (stack, lambda n: (who.random(n, 256), matrix.float(), *block)),
    }
    if who.name == "compile":
        who.torch.compiler.reset()
    for label, (fn, operands) in sweeps.items():
        fused, compiles = who.jit(fn), refuse.cache_info().compiles
        new = sweep(who, fn, fused, map(operands, sizes))
        again = sweep(who, fn, fused, map(operands, sizes[: len(new)]))
        yield f"{label}: new size, us", 1e6 * statistics.median(new)
        yield f"{label}: again, us", 1e6 * statistics.median(again)
        yield f"{label}: mean of new, ms", 1e3 * statistics.mean(new)
        if who.name == "refuse":
            yield f"{label}: kernels compiled", refuse.cache_info().compiles - compiles


STARTS = {
    "load": "refuse.load(sys.argv[1], device)",
    "jit": "refuse.jit(lambda x, w, b: refuse.nn.layer_norm(x, 768, w, b), device)",
}
FROM_THE_START = """
import sys, numpy as np, refuse
device = sys.argv[2]
w = np.ones(768, np.float16)
assert ({start}(np.ones((100, 768), np.float16), w, w) == 1).all()
print(flush=True)
"""


def starting(who: Contender, size: str) -> Figures:
    """From starting Python to the first result of a layer norm, with no cache and then with all."""
    if who.name != "refuse":
        return
    fused = refuse.jit(lambda x, w, b: refuse.nn.layer_norm(x, 768, w, b), who.device)
    w, x = refuse.Spec(768, "f2"), refuse.Spec((refuse.Dim("rows", max=65536), 768), "f2")
    with tempfile.TemporaryDirectory() as folder:
        fused.export(path := f"{folder}/norm.refuse", x, w, w)

        def seconds(program: str, caches: str) -> float:
            settings = os.environ | {cache: f"{folder}/{caches}-{cache}" for cache in CACHES}
            settings |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
            command, start = [sys.executable, "-c", program, path, who.device], time.perf_counter()
            with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE) as child:
                assert child.stdout and child.stdout.readline(), "it failed"
                return time.perf_counter() - start

        bare = "import numpy, refuse; refuse.to_device(numpy.ones(1)); print(flush=True)"
        programs = {name: FROM_THE_START.format(start=start) for name, start in STARTS.items()}
        programs |= {"driver alone": bare} if who.device == "cuda" else {}
        for name, program in programs.items():
            seconds(program, f"{name}-warm")
            cold = [seconds(program, f"{name}-{k}") for k in range(3)]
            warm = [seconds(program, f"{name}-warm") for _ in range(3)]
            yield f"start, {name}, cold, ms", 1e3 * statistics.median(cold)
            yield f"start, {name}, warm, ms", 1e3 * statistics.median(warm)


PARTS = {"import": importing, "first": first_calls, "chains": first_chains, "warm": warm_calls}
PARTS |= {"shapes": new_sizes, "start": starting}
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
