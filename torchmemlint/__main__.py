"""`python -m torchmemlint`."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the working directory first on the path, where the user's `random.py` would be imported.
    if sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(os.path.abspath(__file__))):
        del sys.path[0]

    from torchmemlint.cli import main

    sys.exit(main())
