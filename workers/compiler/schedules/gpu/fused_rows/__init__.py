"""Softmax and the norms on a GPU, which read each row once.

`schedule.py` chooses how threads share a row, and `passes.py` emits their loops. `kept_values.py` finds what they keep
from one pass for the next, and `storage.py` puts that in registers or in shared memory.
"""
