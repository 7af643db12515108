"""Schedules, which turn one kind of kernel into loops.

Start with `schedule.py`, which states the contract. `gpu/` and `cpu/` each hold their schedules, and list them
in their `registry.py`. `vectorize/` is what both are written with, and `headroom.py` serves the attention of both.
"""
