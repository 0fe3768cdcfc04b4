"""What varying costs a kernel: large calls of a function whose sizes vary, beside fixed ones."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import refuse
from benchmarks.clock import time_calls
from benchmarks.results import geometric_mean, row
from refuse import nn

Shapes = Sequence[tuple[int, ...]]


class Family(NamedTuple):
    function: Callable[..., Any]
    dtype: str
    shapes: Callable[..., Shapes]  # of the arguments, from the sizes that vary
    sizes: Sequence[tuple[int, ...]]


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return nn.layer_norm(x, x.shape[-1:], weight, bias)


def linear(x: Any, weight: Any, bias: Any) -> Any:
    return nn.relu(nn.addmm(bias, x, weight))


def group_norm(x: Any, weight: Any, bias: Any) -> Any:
    return nn.group_norm(x, 8, weight, bias, return_stats=True)


def masked(x: Any) -> Any:
    rows, columns = (np.arange(n, like=x) for n in x.shape)
    return np.where(rows[:, None] >= columns, x, 0)


def norm_of(width: int, *sizes: tuple[int, int]) -> Family:
    return Family(layer_norm, "float16", lambda b, s: [(b, s, width), (width,), (width,)], sizes)


def product_of(n: int, k: int, *rows: int) -> Family:
    return Family(linear, "float16", lambda m: [(m, k), (k, n), (n,)], [(m,) for m in rows])


def rows_of(function: Callable[..., Any], dtype: str) -> Family:
    """Each array has about 2**26 elements."""
    widths = (17, 100, 520, 1000, 1101, 2500, 4096, 5001, 9000, 20_000, 50_257, 100_000)
    return Family(function, dtype, lambda r, w: [(r, w)], [(2**26 // w, w) for w in widths])


FAMILIES = {
    "norm rows, 128": norm_of(128, (64, 4096), (37, 9001)),
    "norm rows, 768": norm_of(768, (16, 1000), (64, 1024), (33, 4001)),
    "norm rows, 4096": norm_of(4096, (4, 1000), (8, 2048), (7, 3001)),
    "product M, 4096 x 4096": product_of(4096, 4096, 1500, 2048, 4096, 5000, 16384),
    "product M, 3072 x 768": product_of(3072, 768, 4096, 10_000, 32768),
    "product M, 256 x 1024": product_of(256, 1024, 20_000, 65536),
    "product M, N, K": Family(
        linear,
        "float16",
        lambda m, n, k: [(m, k), (k, n), (n,)],
        [(4096, 4096, 4096), (3000, 5000, 2000), (8192, 1024, 8192), (16384, 2048, 512)],
    ),
    "reshaped product": Family(
        lambda x, w: x.reshape(x.shape[0] // 2, -1) @ w,
        "float16",
        lambda n: [(2 * n, 1024), (2048, 2048)],
        [(8192,), (20_000,)],
    ),
    "group norm": Family(
        group_norm,
        "float16",
        lambda n, h, w: [(n, 32, h, w), (32,), (32,)],
        [(64, 128, 128), (32, 256, 256), (64, 100, 150), (48, 225, 225), (512, 56, 56)],
    ),
    "softmax, f32": rows_of(nn.softmax, "float32"),
    "softmax, f16": rows_of(nn.softmax, "float16"),
    "mean": rows_of(lambda x: x.mean(-1), "float32"),
    "concatenation": Family(
        lambda cache, new: np.concatenate([cache, new], 2),
        "float16",
        lambda n: [(16, 16, n, 128), (16, 16, 1, 128)],
        [(1000,), (4095,)],
    ),
    "division": Family(
        lambda x: x / x.shape[1], "float32", lambda r, c: [(r, c)], [(8192, 8192), (8191, 5001)]
    ),
    "mask": Family(masked, "float16", lambda r, c: [(r, c)], [(8192, 8192), (8191, 5001)]),
}


def contest(family: Family, sizes: tuple[int, ...], device: str) -> dict[str, Callable[[], Any]]:
    """Two earlier calls teach the second function which sizes vary."""

    def arguments(sizes: Sequence[int]) -> list[Any]:
        dtype = getattr(torch, family.dtype)
        return [torch.randn(x, device=device, dtype=dtype) for x in family.shapes(*sizes)]

    def results(fn: Callable[..., Any], args: Sequence[Any]) -> Sequence[Any]:
        found = fn(*args)
        return found if isinstance(found, tuple) else (found,)

    fixed, varying = refuse.jit(family.function, dynamic=False), refuse.jit(family.function)
    for first in (8, 64):
        varying(*arguments([first + 8 * k for k in range(len(sizes))]))
    args = arguments(sizes)
    for got, want in zip(results(varying, args), results(fixed, args), strict=True):
        if not (got.float() - want.float()).norm() <= 1e-3 * want.float().norm():
            raise AssertionError(f"the results differ at {sizes}")
    return {"fixed": partial(results, fixed, args), "varying": partial(results, varying, args)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizes", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the families whose names have one")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    print(row("", "fixed, us", "varying", "speed, %"))
    for name, family in FAMILIES.items():
        if options.words and not any(word in name for word in options.words):
            continue
        sizes = family.sizes if options.device == "cuda" else [(24,) * len(family.sizes[0])]
        contests = [contest(family, each, options.device) for each in sizes]
        print(name)
        speeds = []
        for each, timing in zip(sizes, time_calls(contests, options.device), strict=True):
            fixed, varying = timing["fixed"].microseconds, timing["varying"].microseconds
            speeds.append(100 * fixed / varying)
            print(row(f"  {' x '.join(map(str, each))}", fixed, varying, speeds[-1]))
        print(row("  mean", "", "", geometric_mean(speeds)), flush=True)


if __name__ == "__main__":
    main()
