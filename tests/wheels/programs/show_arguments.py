"""Print the variable GONE and the arguments, as JSON."""

import json
import os
import sys

print(json.dumps([os.environ.get("GONE"), *sys.argv[1:]]))
