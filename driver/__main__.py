"""`python -m tosakit`."""

import sys

from tosakit.cli import main

sys.exit(main())
