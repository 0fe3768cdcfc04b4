"""Time the chained products beside the peers, and attention beside cuDNN and flex_attention."""

import argparse
import itertools
import sys
from dataclasses import replace

from benchmarks.cases import Case
from benchmarks.chained_workloads import CHAINED, EIGHT, qkv
from benchmarks.measure import add_options, add_peers_option, contender_names, measure
from benchmarks.results import EXPERT, PEERS, geometric_mean, ratio, report_failures, row
from benchmarks.workloads import SIZES

TOKENS, WIDTH = 16384, 2048  # of the sweep: batch times length, and heads times head size


def cases_of(group: str, size: str) -> list[Case]:
    if group == "sweep":
        cases = []
        for name, d, n in itertools.product(EIGHT[:2], (64, 128), (1024, 2048, 4096, 8192)):
            operands = tuple(qkv(TOKENS // n, WIDTH // d, n, d))
            cases.append(Case(f"{name} {d} {n}", CHAINED[name].function, operands, has_heads=True))
        return cases
    names = [name for name in CHAINED if (name in EIGHT) == (group == "eight")]
    return [replace(CHAINED[x].case(size), has_heads=x.startswith("attention")) for x in names]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chains", description=__doc__)
    parser.add_argument("group", nargs="?", choices=["eight", "variants", "sweep"], default="eight")
    parser.add_argument("--size", choices=SIZES, default="full")
    add_peers_option(parser, default=(*PEERS, EXPERT))
    add_options(parser)
    options = parser.parse_args()
    columns = contender_names(options)

    print(row("microseconds", *columns, "vs best", "launches"), flush=True)
    results = []
    for result in measure(cases_of(options.group, options.size), options):
        results.append(result)
        scores = ratio(result.speed_up()), result.launches.get("refuse", "-")
        print(row(result.name, *map(result.time, columns), *scores), flush=True)
    mean = geometric_mean(result.speed_up() for result in results)
    print(f"\nOn {max(result.device for result in results)}, the geometric mean is {ratio(mean)}.")
    return report_failures(results)


if __name__ == "__main__":
    sys.exit(main())
