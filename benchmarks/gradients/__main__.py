"""Time gradients beside the peers, and dropout and a KV cache beside a copy of their bytes."""

import argparse
import math
import sys

from benchmarks.gradients.workloads import cases_of, zipf_case
from benchmarks.measure import add_options, add_peers_option, contender_names, measure
from benchmarks.results import (
    EXPERT,
    PEERS,
    Result,
    geometric_mean,
    ratio,
    report_failures,
    row,
    save,
)
from benchmarks.workloads import SIZES


def print_kernels(results: list[Result]) -> None:
    for result in results:
        print(f"\nrefuse's kernels for {result.name}, in microseconds")
        for name, microseconds in result.kernels.get("refuse", {}).items():
            print(f"{microseconds:10.1f}  {name}")


def main() -> int:
    peers = (*PEERS, EXPERT)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gradients", description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="full")
    add_peers_option(parser, default=peers)
    parser.add_argument(
        "--attention-peers",
        nargs="*",
        choices=peers,
        default=peers,
        help="which of those also run attention, where all but the expert store the scores",
    )
    parser.add_argument("--profile", action="store_true", help="list refuse's kernels")
    add_options(parser)
    options = parser.parse_args()
    columns = contender_names(options)
    left_out = tuple(peer for peer in peers if peer not in options.attention_peers)
    counted = cases_of(options.size, left_out=left_out)

    print(row("microseconds", *columns, "vs best", "launches"), flush=True)
    results = []
    for result in measure([*counted, zipf_case(options.size)], options):
        results.append(result)
        scores = ratio(result.speed_up()), result.launches.get("refuse", "-")
        print(row(result.name, *map(result.time, columns), *scores), flush=True)
    speed_ups = [x.speed_up() for x in results[: len(counted)] if not math.isnan(x.speed_up())]
    device, mean = max(result.device for result in results), ratio(geometric_mean(speed_ups))
    print(f"\nOn {device}, the geometric mean of {len(speed_ups)}, without Zipf's ids, is {mean}.")

    print("\n" + row("largest error / our bound", *columns))
    for result in results:
        print(row(result.name, *(result.errors.get(x, math.nan) for x in columns), digits=2))
    status = report_failures(results)

    from benchmarks.gradients import beside_a_copy  # late, as it brings PyTorch into this process

    print("\n" + row("microseconds", "refuse", "copy", "% of copy", "launches"), flush=True)
    others = beside_a_copy.measure(options.size, options.device)
    for result in others:
        scores = f"{result.percent_of_copy():.0f}", result.launches.get("refuse", "-")
        print(row(result.name, result.time("refuse"), result.time("copy"), *scores))
    if options.json:
        save(results + others, options.json)
    if options.profile:
        print_kernels(results + others)
    return status | report_failures(others)


if __name__ == "__main__":
    sys.exit(main())
