"""`python -m refuse`."""

import sys

from refuse.cli.commands import main

if __name__ == "__main__":
    sys.exit(main())
