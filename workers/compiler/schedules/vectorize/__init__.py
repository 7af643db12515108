"""Emits a kernel's scalar body for several iterations at once. CPU and GPU schedules are both written with this.

A schedule builds its loops with `loops.py`, and then asks `nest.py` to run the body at some position. `vectorizer.py`
emits the body's ops on vectors, and `reduction.py` its reduction loops. So every schedule serves whatever has fused
into its kernel.
"""
