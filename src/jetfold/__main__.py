"""`python -m jetfold`, which is the `jetfold` command."""

import sys

from jetfold._cli import main

if __name__ == "__main__":
    sys.exit(main())
