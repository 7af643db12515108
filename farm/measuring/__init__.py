"""The packed GPU check, which runs and times built kernels on a machine that has a GPU but no compiler.

`check_packing.py` makes the archive, as `check_settings.py` tells it. `check.py` is the archive's main program, which
`check_timing.py` and `stopwatch.py` serve. This folder goes into the archive whole, so of the farm's own code it may
import only `farm.runtime` and `farm.errors`.
"""
