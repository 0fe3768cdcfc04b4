"""Time a training step of whole models: eager, under torch.compile, and with our back end.

Each contender gets a process of its own with empty caches, so its first step pays for everything.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from benchmarks.results import row
from refuse.frontends.torch.region import Region
from refuse.pytorch import backend

BACKENDS = {"eager": None, "compile": "inductor", "refuse": backend}
WARM_UP, STEPS = 5, 20
SAMPLED = 4096  # elements of each gradient that are compared with eager's
TOLERANCE = 0.05  # of bf16 gradients, as a share of their norm


def gpt2() -> tuple[Any, tuple[int, int]]:
    config = GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    return GPT2LMHeadModel(config), (16, 1024)


def llama() -> tuple[Any, tuple[int, int]]:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 6}
    config = LlamaConfig(**sizes, num_attention_heads=16, num_key_value_heads=4, use_cache=False)
    return LlamaForCausalLM(config), (8, 2048)


MODELS = {"gpt2": gpt2, "llama": llama}


class Measurement(NamedTuple):
    first_step: float  # seconds
    our_share: float  # of the first step, the seconds that refuse took to plan and compile
    step: float  # seconds, the median
    peak_bytes: int
    gradients: np.ndarray
    kernels: list[tuple[str, int, float]]  # name, launches and microseconds in one step


def measure(name: str, contender: str, cache: str) -> Measurement:
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "REFUSE_CACHE_DIR"):
        os.environ[variable] = os.path.join(cache, variable)
    os.environ["CUDA_CACHE_PATH"] = os.path.join(cache, "driver")
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, shape = MODELS[name]()
        tokens = torch.randint(model.config.vocab_size, shape)
    model = model.to(torch.bfloat16).train()
    run = torch.compile(model, backend=BACKENDS[contender]) if BACKENDS[contender] else model

    def step() -> float:
        start = time.perf_counter()
        model.zero_grad()
        run(input_ids=tokens, labels=tokens).loss.backward()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    ours: list[float] = []

    def timed(owner: Any, function: str) -> Any:
        """Only the outermost call counts."""
        original = getattr(owner, function)

        def call(*args: Any) -> Any:
            start, count = time.perf_counter(), len(ours)
            result = original(*args)
            ours[count:] = [time.perf_counter() - start]
            return result

        return mock.patch.object(owner, function, call)

    ahead = timed(sys.modules[backend.__module__], "compile_ahead")
    with timed(Region, "translate"), timed(Region, "compile"), ahead:
        first = step()
    for _ in range(WARM_UP):
        step()
    torch.cuda.reset_peak_memory_stats()
    median = statistics.median(step() for _ in range(STEPS))
    peak = torch.cuda.max_memory_allocated()
    samples = [p.grad.flatten()[:: max(1, p.numel() // SAMPLED)] for p in model.parameters()]
    gradients = torch.cat(samples).float().cpu().numpy()
    return Measurement(first, sum(ours), median, peak, gradients, kernels(step))


def kernels(step: Callable[[], float]) -> list[tuple[str, int, float]]:
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        step()
    launches: Counter[str] = Counter()
    times: Counter[str] = Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            launches[event.name] += 1
            times[event.name] += event.time_range.elapsed_us()
    return [(name, launches[name], total) for name, total in times.most_common()]


def in_new_process(name: str, contender: str) -> Measurement:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.models"])
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure, name, contender, cache).result()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=["compile"], default=["compile"])
    parser.add_argument("--kernels", action="store_true", help="show each kernel's time")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    print(f"On {torch.cuda.get_device_name()}, with PyTorch {torch.__version__}:")
    print(row("", "step, ms", "first, s", "ours, s", "peak, GB", "launches", "error"))
    errors = []
    for name in options.models:
        for contender in ("eager", *options.peers, "refuse"):
            result = in_new_process(name, contender)
            if contender == "eager":
                expected = result.gradients
            errors.append(np.linalg.norm(result.gradients - expected) / np.linalg.norm(expected))
            times = 1e3 * result.step, result.first_step, result.our_share
            figures = *times, result.peak_bytes / 1e9
            launches = sum(count for _, count, _ in result.kernels)
            cells = *(f"{x:.2f}" for x in figures), str(launches), f"{errors[-1]:.1e}"
            print(row(f"{name}, {contender}", *cells), flush=True)
            for kernel, count, microseconds in result.kernels if options.kernels else ():
                print(f"{microseconds:12.0f} us {count:4} x {kernel[:100]}")
    if not all(error < TOLERANCE for error in errors):
        print(f"Some gradients differ from eager's by more than {TOLERANCE}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
