"""Dropout and a KV cache. They draw or write in place, so each has a check of its own.

Each function of sizes raises unless refuse is right, and gives a call and the bytes it must move.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

import refuse
from benchmarks import clock, contenders, contest
from benchmarks.contest import WrongResult
from benchmarks.results import Result
from benchmarks.workloads import Array, Sizes, bf16
from refuse import nn

DROPOUT, NEW_TOKENS = 0.1, 4


def _is_kept(x: Array, rng: np.random.Generator) -> Array:
    return rng.random(x.shape, np.float32) >= DROPOUT


def _dropout_norm(x: Array, skip: Array, w: Array, b: Array, rng: np.random.Generator) -> Array:
    total = skip + np.where(_is_kept(x, rng), x / (1 - DROPOUT), 0)
    return nn.layer_norm(total, w.shape, w, b).astype(x.dtype)


def dropout_add_norm(device: str, m: int, n: int) -> tuple[clock.Call, int]:
    tensors = [each.tensor(device) for each in (bf16(m, n), bf16(m, n), bf16(n), bf16(n))]
    jitted, rng = refuse.jit(_dropout_norm), np.random.default_rng(0)
    got = jitted(*tensors, rng)

    is_kept = refuse.jit(_is_kept)(tensors[0], np.random.default_rng(0))
    share = is_kept.sum().item() / (m * n)
    if abs(share - (1 - DROPOUT)) > 5 * math.sqrt(DROPOUT * (1 - DROPOUT) / (m * n)):
        raise WrongResult(f"{share:.5f} of the elements are kept")
    x, skip, w, b = (tensor.double() for tensor in tensors)
    want = F.layer_norm(skip + is_kept * x / (1 - DROPOUT), (n,), w, b)
    if not (error := contest.errors_of(got, want).max().item()) <= contest.TOLERANCES[got.dtype]:
        raise WrongResult(f"the result is off by {error:.2g}")
    return lambda: [jitted(*tensors, rng)], sum(each.nbytes for each in (*tensors, got))


def _append(cache: Array, new: Array, position: Array) -> None:
    cache[:, :, position : position + NEW_TOKENS] = new


def cache_append(device: str, batch: int, heads: int, n: int, d: int) -> tuple[clock.Call, int]:
    cache, new = (bf16(batch, heads, length, d).tensor(device) for length in (n, NEW_TOKENS))
    jitted, want = refuse.jit(_append), cache.clone()
    for start in (0, n - NEW_TOKENS, n // 3):
        position = torch.tensor(start, device=device)
        jitted(cache, new, position)
        want[:, :, start : start + NEW_TOKENS] = new
        if not torch.equal(cache, want):
            raise WrongResult(f"the cache is wrong after a write at {start}")
    return lambda: [jitted(cache, new, position)], 2 * new.nbytes


SHAPES: dict[Callable[..., tuple[clock.Call, int]], dict[str, Sizes]] = {
    dropout_add_norm: {"full": (32768, 4096), "other": (26003, 5120), "small": (9, 200)},
    cache_append: {"full": (8, 32, 8192, 128), "other": (7, 40, 10001, 96), "small": (1, 2, 30, 8)},
}


def measure(size: str, device: str) -> list[Result]:
    results = []
    contests: list[dict[str, clock.Call]] = []
    for prepare, shapes in SHAPES.items():
        result = Result(prepare.__name__, prepare.__name__, "bfloat16", [shapes[size]])
        results.append(result)
        try:
            call, result.nbytes = prepare(device, *shapes[size])
        except (WrongResult, refuse.RefuseError) as error:
            result.failures["refuse"] = f"{type(error).__name__}: {error}"[:300]
            contests.append({})
        else:
            contests.append({"refuse": call, "copy": contenders.copy_of(result.nbytes, device)})
    contest.time_contests(contests, results, device)
    return results
