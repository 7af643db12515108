"""Answers for people: how a job went, what a shard became, why it missed, and what the cache holds.

These files back the dashboard, and `miss_causes.py`, with `differences.py` and `model_kernels.py`, also backs
`farm explain`. They return plain data, which `api/` renders. None changes a job or adds an entry, though some parse or
compile a source to show it, and `explain` writes to the index what any lookup does.
"""
