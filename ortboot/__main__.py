"""Make `python -m ortboot` the same as the command `ortboot`."""

import sys

from ortboot._cli import main

if __name__ == "__main__":
    sys.exit(main())
