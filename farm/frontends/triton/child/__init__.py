"""The process that runs the user's Python and Triton's front end. `server.py` is its main loop.

It imports nothing of `api`, `cache` or `workers`, since the user's project may have modules of those names.
"""
