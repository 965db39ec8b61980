"""`python -m tasclib.cli`."""

import sys

from tasclib.cli import main

sys.exit(main())
