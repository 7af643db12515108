"""The coordinator, which takes a job to its results. All its state is in the index, so any process may die.

    early_hits.py  a command's hits are answered at once, and only its other shards go on
    jobs.py        a submission becomes a job, with a `new` shard for each kernel and target
    planner.py     each new shard gets a key (keying/), and becomes a hit, a known failure, or `queued`
    queueing/      queued shards wait on one task for each key, which is leased in fair shares
    models.py      a model's task waits on further tasks for its kernels, and is then assembled
    dispatcher.py  leased tasks go to a pool of workers, in batches (batches.py)
    recorder.py    the workers' reports become entries, failures and retries, and end the waiting shards

Start with `coordinator.py`, which wires these together.
"""
