"""The steps of one call of a kernel.

`call.py` checks what the caller passed, `storage.py` and `workspace.py` decide where each buffer goes, and `run.py`
enters the host code and serves its callbacks. `fast_path.py` skips all of those for a small CPU call that repeats.
"""
