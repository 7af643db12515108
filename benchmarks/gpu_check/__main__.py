"""Writes the projects FOLDER/checked and FOLDER/timed, for `farm pack-check`."""

import sys
from pathlib import Path

from benchmarks.gpu_check import checked, timed
from benchmarks.gpu_check.projects import write

write(Path(sys.argv[1], "checked"), checked.PROGRAMS, checked.TARGETS)
write(Path(sys.argv[1], "timed"), timed.PROGRAMS, timed.TARGETS, is_timed=True)
