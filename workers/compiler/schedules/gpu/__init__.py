"""Schedules for GPUs, which no vendor is named in.

`schedule.py` says what a GPU schedule provides, `registry.py` lists them, and `stage.py` picks and runs one for each
kernel. The schedules are `map.py`, `transpose.py`, `reduction.py`, `fused_rows/`, `matmul.py`, `matrix_matmul.py`,
`attention/`, `warpgroups/`, `forall.py`, `routine.py` and `user_kernel.py`. They are written with `block.py`,
`vectorizer.py`, `thread_group.py` and `tiles/`. `groups.py` joins the schedules of kernels that share a launch.
"""
