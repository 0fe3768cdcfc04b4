"""Time everyday NumPy programs from many fields beside the peers."""

import argparse
import math
import sys

from benchmarks.everyday import FIELDS, PROGRAMS
from benchmarks.measure import add_options, add_peers_option, contender_names, measure
from benchmarks.results import PEERS, geometric_mean, ratio, report_failures, row
from benchmarks.workloads import SIZES


def names_by_field() -> dict[str, list[str]]:
    return {
        field.__name__.rpartition(".")[2]: [
            name
            for name, cases in PROGRAMS.items()
            if cases["full"].function.__module__ == field.__name__
        ]
        for field in FIELDS
    }


def main() -> int:
    fields = names_by_field()
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.everyday",
        description=__doc__,
        epilog=" ".join(f"{field}: {', '.join(names)}." for field, names in fields.items()),
    )
    parser.add_argument("names", nargs="*", help="programs or fields (default: all)")
    parser.add_argument("--size", choices=SIZES, default="full")
    add_peers_option(parser, default=PEERS)
    add_options(parser)
    options = parser.parse_args()
    names = [name for word in options.names or fields for name in fields.get(word, [word])]
    if unknown := [name for name in names if name not in PROGRAMS]:
        parser.error(f"no program or field is called {', '.join(unknown)}; --help lists them")
    cases = [PROGRAMS[name][options.size] for name in dict.fromkeys(names)]
    columns = [*contender_names(options), "copy"]

    print(row("microseconds", *columns, "vs best", "launches"), flush=True)
    results = []
    for result in measure(cases, options, warmed=("compile", "xla")):
        results.append(result)
        scores = ratio(result.speed_up()), result.launches.get("refuse", "-")
        print(row(result.name, *map(result.time, columns), *scores), flush=True)
    if compared := [result for result in results if not math.isnan(result.speed_up())]:
        mean = geometric_mean(result.speed_up() for result in compared)
        lowest = min(compared, key=lambda result: result.speed_up())
        print(f"\nOn {lowest.device}, the geometric mean of {len(compared)} is {ratio(mean)}.")
        print(f"The lowest is {lowest.name}, at {ratio(lowest.speed_up())}.")
    return report_failures(results)


if __name__ == "__main__":
    sys.exit(main())
