"""`farm tune`: a shard goes in, and the configurations that make it faster on this machine's device come out.

    tuner.py            takes one shard from its default, through a search and two more measurements, to its winners
    search.py           which configuration of a kernel to try next, and what has been learnt so far
    trials.py           builds programs with some of those on the farm, and has them checked and timed
    device_process.py   the child process in which they run, under a deadline
    kinds.py, runs.py   what the candidates of a kind of source are, and how one is run

Only the last two know what is being tuned. `kinds.py` says how to add a kind.
"""
