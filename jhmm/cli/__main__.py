"""`python -m jhmm.cli`, the same as the `jhmm` command."""

import sys

from jhmm.cli import main

sys.exit(main())
