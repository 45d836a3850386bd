"""`python -m tosakit`."""

import sys

from tosakit.cli import main

if __name__ == "__main__":
    sys.exit(main())
