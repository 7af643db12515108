"""Read-only answers for people: how a job went, what a shard became, why it missed, and what the cache holds.

Each file backs one part of the dashboard, and `miss_causes.py` also backs `farm explain`. They return plain data, which
`api/` renders.
"""
