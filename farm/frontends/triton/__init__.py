"""The client's side of Triton: a Python file and a manifest's keys become Triton's IR for each shard.

front_end.py    makes each variant
    keys.py         checks the keys against the function
signatures.py   reads the key `signature`
candidates.py   reads the key `candidates`, for `farm tune`
tracer.py       asks the child process for the IR, or else recalls its earlier answers
child/          that process. It alone imports Triton and the user's Python
own_cache.py    writes a built shard into Triton's own cache
"""
