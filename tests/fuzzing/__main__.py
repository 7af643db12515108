"""`python -m tests.fuzzing`."""

import sys

from tests.fuzzing.command import main

if __name__ == "__main__":
    sys.exit(main())
