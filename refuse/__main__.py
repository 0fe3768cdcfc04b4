"""The command line: `python -m refuse <command>`."""

import argparse
import sys
from collections.abc import Sequence

from refuse import demo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m refuse", description="A GPU kernel fuser: NumPy code in, fused PTX out."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="command")

    summary = "fuse a layer norm, check it against NumPy and show the speed-up"
    commands.add_parser("demo", help=summary, description=summary).set_defaults(run=demo.run)

    return parser.parse_args(arguments).run()


if __name__ == "__main__":
    sys.exit(main())
