"""`python -m hrx_runtime` is `hrx`."""

import sys

from .cli import main

sys.exit(main())
