"""Pools of workers, which turn an `Assignment` from the coordinator into stored results and a `Report`.

Start at `pool`, which has the interface. `local` implements it for the commands, and `ray` for the server. The workers
of both run `assignments.run_assignment`.
"""
