"""Time plain matrix products beside cuBLAS, which is what eager PyTorch calls.

Sizes are MxNxK. A layout has a letter for A and one for B: N for C order, T for transposed.
"""

import argparse
import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.cases import Case, Operand
from benchmarks.measure import add_options, measure
from benchmarks.results import geometric_mean, ratio, report_failures, row
from benchmarks.workloads import Array, matmul

Size = tuple[int, int, int]

DTYPES = {"bf16": "bfloat16", "f32": "float32", "tf32": "float32", "int8": "int8"}


def int8_matmul(a: Array, b: Array) -> Array:
    return np.matmul(a, b, dtype=np.int32)


def matrix(rows: int, columns: int, dtype: str, layout: str) -> Operand:
    strides = (1, rows) if layout == "T" else None
    between = (-127, 128) if dtype == "int8" else None
    return Operand((rows, columns), dtype, between=between, strides=strides)


def product(kind: str, size: Size, layout: str) -> Case:
    m, n, k = size
    operands = matrix(m, k, DTYPES[kind], layout[0]), matrix(k, n, DTYPES[kind], layout[1])
    function = int8_matmul if kind == "int8" else matmul
    return Case(f"{kind} {m}x{n}x{k} {layout}", function, operands, tf32=kind == "tf32")


def products(kind: str, sizes: Sequence[Size], layouts: Sequence[str] = ("NN", "NT")) -> list[Case]:
    return [product(kind, size, layout) for size in sizes for layout in layouts]


def cubes(*sides: int) -> list[Size]:
    return [(side, side, side) for side in sides]


SKINNY = [
    (1, 8192, 8192),
    (8, 14336, 4096),
    (16, 4096, 14336),
    (64, 8192, 8192),
    (128, 4096, 4096),
    (8192, 64, 8192),
    (8192, 8192, 64),
    (128, 128, 65536),
]
ODD = [
    (1000, 1000, 1000),
    (3001, 3000, 3000),
    (4095, 4097, 4093),
    (2048, 50257, 768),
    (2048, 768, 50257),
]
GROUPS = {
    "square": products("bf16", cubes(2048, 3072, 4096, 6144, 8192))
    + products("bf16", cubes(4096), ["TN", "TT"]),
    "small": products("bf16", cubes(128, 256, 512, 1024, 1536)),
    "skinny": products("bf16", SKINNY),
    "odd": products("bf16", ODD),
    "f32": products("f32", cubes(1024, 4096)),
    "tf32": products("tf32", cubes(1024, 4096)),
    "int8": products("int8", cubes(1024, 4096)),
}


def main() -> int:
    options = parse_arguments()
    cases = [case for group in options.groups for case in GROUPS[group]]

    print(row("microseconds", "refuse", "cuBLAS", "TFLOP/s", "vs cuBLAS", "launches"), flush=True)
    results = []
    for result in measure(cases, options):
        results.append(result)
        (m, k), (_, n) = result.shapes
        teraflops = 2 * m * n * k / result.time("refuse") / 1e6
        times = result.time("refuse"), result.time("eager")
        launches = result.launches.get("refuse") or "-"
        print(row(result.name, *times, teraflops, ratio(result.speed_up()), launches), flush=True)

    print(f"\nOn {max(result.device for result in results)}:")
    print(row("vs cuBLAS", "geomean", "worst"))
    compared = [result for result in results if {"refuse", "eager"} <= set(result.microseconds)]
    for group in options.groups:
        names = {case.name for case in GROUPS[group]}
        speed_ups = [result.speed_up() for result in compared if result.name in names]
        if speed_ups:
            print(row(group, ratio(geometric_mean(speed_ups)), ratio(min(speed_ups))))
    return report_failures(results)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gemm_sweep", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    add_options(parser)
    parser.set_defaults(peers=["eager"])
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(main())
