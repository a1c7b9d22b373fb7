"""The `__main__.py` of a zipapp that holds ortboot."""

import sys

from ortboot._cli import main

sys.exit(main())
