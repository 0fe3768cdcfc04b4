"""Look for cliffs: time four ops over many row widths, as a percentage of copy speed."""

import argparse
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks import workloads
from benchmarks.cases import Case, Operand
from benchmarks.measure import add_options, add_peers_option, contender_names, measure
from benchmarks.results import Result, geometric_mean, report_failures

OPS: dict[str, Callable[..., Any]] = {
    "softmax": workloads.wide_softmax,
    "layer_norm": workloads.layer_norm,
    "row_sum": workloads.row_sum,
    "column_sum": workloads.column_sum,
}
ITEM_SIZES = {"bfloat16": 2, "float32": 4}

POWERS_OF_TWO = [2**n for n in (4, 5, 6, 7, 8, 10, 12, 13, 14, 15, 16, 17, 18)]
JUST_PAST = [2**n + 1 for n in (4, 7, 10, 12, 14, 16)]
OTHERS = [48, 99, 768, 3001, 50257, 200_000]
WIDTHS = sorted(POWERS_OF_TWO + JUST_PAST + OTHERS)


def make_case(op: str, dtype: str, width: int, megabytes: float) -> Case:
    rows = max(1, round(megabytes * 2**20 / ITEM_SIZES[dtype] / width))
    operands = [Operand((rows, width), dtype)]
    if op == "layer_norm":
        operands += [Operand((width,), dtype)] * 2
    return Case(f"{op} {dtype} {width}", OPS[op], tuple(operands))


def main() -> int:
    options = parse_arguments()
    names = contender_names(options)
    series = list(itertools.product(options.ops, options.dtypes))
    cases = [
        make_case(op, dtype, width, options.megabytes)
        for width in options.widths
        for op, dtype in series
    ]

    print(f"% of copy: {' / '.join(names)}")
    print_line("", [op for op, _ in series])
    print_line("width", [dtype for _, dtype in series])
    results = []
    for result in measure(cases, options):
        results.append(result)
        if len(results) % len(series) == 0:
            width = result.shapes[0][1]
            print_line(str(width), [cell(each, names) for each in results[-len(series) :]])

    timed = [result for result in results if "refuse" in result.microseconds]
    if timed:
        mean = geometric_mean(result.percent_of_copy() for result in timed)
        worst = min(timed, key=Result.percent_of_copy)
        print(f"\nOn {worst.device}: geometric mean {mean:.0f}% of copy")
        print(f"The slowest is {worst.name}, at {worst.percent_of_copy():.0f}%")
    return report_failures(results)


def cell(result: Result, names: Sequence[str]) -> str:
    return "/".join(f"{result.percent_of_copy(name):.0f}" for name in names).replace("nan", "-")


def print_line(label: str, cells: Sequence[str]) -> None:
    print(f"{label:>7}", *(f"{text:>11}" for text in cells), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=list(OPS), default=list(OPS))
    parser.add_argument("--dtypes", nargs="+", choices=list(ITEM_SIZES), default=list(ITEM_SIZES))
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument("--megabytes", type=float, default=256, help="the size of each input")
    add_peers_option(parser, default=[])
    add_options(parser)
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(main())
