"""usage: python -m benchmarks.batchnorm PART

cards [SHARE...] | zoo [cpu|card] [NET...] | digits [cpu|card] | timing
"""

import importlib
import sys

if __name__ == "__main__":
    if sys.argv[1:2] not in (["cards"], ["zoo"], ["digits"], ["timing"]):
        sys.exit(__doc__)
    sys.exit(importlib.import_module(f"{__package__}.{sys.argv[1]}").main(*sys.argv[2:]))
