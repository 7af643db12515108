"""The packed GPU check, which runs and times built kernels on a machine that has a GPU but no compiler.

`check_packing.py` makes the archive, and `check.py` is its main program, which `check_timing.py` and `stopwatch.py`
serve. This folder goes into the archive whole, so it may import only `farm.runtime` and `farm.errors`.
"""
