"""Time the workloads beside eager PyTorch, torch.compile, XLA and a copy of the same bytes."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks.measure import add_options, add_peers_option, contender_names, measure
from benchmarks.results import PEERS, Result, geometric_mean, ratio, report_failures, row
from benchmarks.workloads import GROUPS, SIZES, WORKLOADS


def main() -> int:
    options = parse_arguments()
    cases = [WORKLOADS[name].case(options.size) for name in options.workloads]
    columns = [*contender_names(options), "copy"]

    print(row("microseconds", *columns, "% of copy", "vs best", "launches"), flush=True)
    results = []
    for result in measure(cases, options):
        results.append(result)
        times = [result.time(column) for column in columns]
        launches = f"{result.launches.get('refuse') or '-'} of {WORKLOADS[result.name].launches}"
        scores = result.percent_of_copy(), ratio(result.speed_up()), launches
        print(row(result.name, *times, *scores), flush=True)
        if options.kernels:
            for kernel, microseconds in result.kernels.get("refuse", {}).items():
                print(row(f"  {kernel[:25]}", microseconds))

    print_means(results)
    return report_failures(results)


def print_means(results: Sequence[Result]) -> None:
    print(f"\nOn {max(result.device for result in results)}:")
    print(row("geometric means", "% of copy", "vs best", "measured"))
    for group, names in GROUPS.items():
        members = [r for r in results if r.name in names and "refuse" in r.microseconds]
        if members:
            of_copy = geometric_mean(result.percent_of_copy() for result in members)
            speed_up = geometric_mean(result.speed_up() for result in members)
            print(row(group, of_copy, ratio(speed_up), f"{len(members)} of {len(names)}"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"names, or groups: {', '.join(GROUPS)} (default: all)"
    )
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--kernels", action="store_true", help="show each of our kernels' time")
    add_peers_option(parser, default=PEERS)
    add_options(parser)
    options = parser.parse_args()

    names = [name for word in options.workloads for name in GROUPS.get(word, [word])]
    for name in names:
        if name not in WORKLOADS:
            parser.error(f"no workload {name!r}; choose from {', '.join([*GROUPS, *WORKLOADS])}")
    options.workloads = list(dict.fromkeys(names or WORKLOADS))
    return options


if __name__ == "__main__":
    sys.exit(main())
