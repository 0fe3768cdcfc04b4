"""Time a step of whole models: eager, under torch.compile, and with our back end.

Each contender gets a process of its own with empty caches, so its first step pays for everything.
Several may compile side by side. They then wait for each other, and are timed one at a time.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.model_workloads import MODELS, Workload
from benchmarks.results import Result, geometric_mean, row, save
from refuse.pytorch import backend

CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "compile": torch.compile,
    "refuse": partial(torch.compile, backend=backend),
    "compile, graphs": partial(torch.compile, mode="reduce-overhead"),
    "refuse, graphs": partial(torch.compile, backend=backend, mode="reduce-overhead"),
}
WARM_UP, STEPS = 5, 30
TOLERANCE = 0.05  # of bf16 results and gradients, as a share of their norm

Entry = tuple[str, str]  # a model and a contender


class Measurement(NamedTuple):
    first_step: float  # seconds
    step: float  # seconds, the median
    peak_bytes: int
    sample: np.ndarray
    kernels: list[tuple[str, int, float]]  # name, launches and microseconds in one step


def seconds(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(entry: Entry, cache: str, compiled: Any, turn: Any) -> Measurement:
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "REFUSE_CACHE_DIR"):
        os.environ[variable] = os.path.join(cache, variable)
    os.environ["CUDA_CACHE_PATH"] = os.path.join(cache, "driver")
    torch.manual_seed(0)
    try:
        with torch.device("cuda"):
            workload = MODELS[entry[0]](CONTENDERS[entry[1]])
        with turn if entry[1] == "eager" else nullcontext():  # all at once would not fit in memory
            first = seconds(workload.step)
            torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with turn:
        result = Measurement(first, *_timed(workload), kernels(workload.step))
        torch.cuda.empty_cache()
    return result


def _timed(workload: Workload) -> tuple[float, int, np.ndarray]:
    for _ in range(WARM_UP):
        seconds(workload.step)
    torch.cuda.reset_peak_memory_stats()
    median = statistics.median(seconds(workload.step) for _ in range(STEPS))
    peak = torch.cuda.max_memory_allocated()
    torch.manual_seed(1)
    return median, peak, workload.sample(workload.step()).cpu().numpy()


def kernels(step: Callable[[], Any]) -> list[tuple[str, int, float]]:
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        seconds(step)
    launches: Counter[str] = Counter()
    times: Counter[str] = Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            launches[event.name] += 1
            times[event.name] += event.time_range.elapsed_us()
    return [(name, launches[name], total) for name, total in times.most_common()]


def side_by_side(entries: list[Entry]) -> Iterator[tuple[Entry, Measurement]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.model_workloads", "refuse.pytorch"])
    with (
        tempfile.TemporaryDirectory() as cache,
        context.Manager() as manager,
        ProcessPoolExecutor(len(entries), context) as pool,
    ):
        shared = manager.Barrier(len(entries)), manager.Lock()
        jobs = [pool.submit(measure, x, f"{cache}/{k}", *shared) for k, x in enumerate(entries)]
        yield from zip(entries, (job.result() for job in jobs), strict=True)


def _entries(models: list[str], contender: str) -> list[Entry]:
    """Only decoding waits for the host, so only there are CUDA graphs timed too."""
    replayed = [x for x in models if "decode" in x and contender != "eager"]
    return [(x, contender) for x in models] + [(x, f"{contender}, graphs") for x in replayed]


def _best_steps(model: str, results: dict[Entry, Measurement]) -> Result:
    """Each contender's step, with CUDA graphs if those are faster."""
    result = Result(model, model, "bfloat16", [], torch.cuda.get_device_name())
    for (name, contender), measurement in results.items():
        if name == model:
            peer, step = contender.removesuffix(", graphs"), 1e6 * measurement.step
            result.microseconds[peer] = min(step, result.microseconds.get(peer, step))
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=["compile"], default=["compile"])
    parser.add_argument("--jobs", type=int, default=1, help="how many compile side by side")
    parser.add_argument("--kernels", action="store_true", help="show each kernel's time")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    print(f"On {torch.cuda.get_device_name()}, with PyTorch {torch.__version__}:")
    print(" " * 8 + row("", "step, ms", "first, s", "peak, GB", "GPU, ms", "launches", "error"))
    results: dict[Entry, Measurement] = {}
    errors: list[float] = []
    for contender in ("eager", *options.peers, "refuse"):
        entries = _entries(options.models, contender)
        for start in range(0, len(entries), options.jobs):
            for entry, result in side_by_side(entries[start : start + options.jobs]):
                results[entry] = result
                expected = results[entry[0], "eager"].sample
                error = float(np.linalg.norm(result.sample - expected) / np.linalg.norm(expected))
                show(entry, result, error, options.kernels)
                errors += [error] if contender == "refuse" else []  # Inductor draws other numbers

    compared = [_best_steps(model, results) for model in options.models]
    if options.json:
        save(compared, options.json)
    ratios = {result.name: result.speed_up() for result in compared}
    print("\nTimes the best peer:")
    for name, ratio in (*ratios.items(), ("geometric mean", geometric_mean(ratios.values()))):
        print(row(name, ratio, digits=2))
    if not all(error < TOLERANCE for error in errors):
        print(f"Some of our results differ from eager's by more than {TOLERANCE}.", file=sys.stderr)
        return 1
    return 0


def show(entry: Entry, result: Measurement, error: float, with_kernels: bool) -> None:
    busy = sum(microseconds for _, _, microseconds in result.kernels) / 1e3
    figures = 1e3 * result.step, result.first_step, result.peak_bytes / 1e9, busy
    launches = sum(count for _, count, _ in result.kernels)
    print(row(", ".join(entry).ljust(36), *figures, launches, f"{error:.1e}", digits=2), flush=True)
    for kernel, count, microseconds in result.kernels if with_kernels else ():
        print(f"{microseconds:12.0f} us {count:4} x {kernel[:100]}")


if __name__ == "__main__":
    sys.exit(main())
