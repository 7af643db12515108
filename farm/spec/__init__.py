"""Plain data that the other folders share, with the checks on it. Nothing here opens a cache or a connection.

A request is made of `kernels.py` and `shards.py`, and is answered with the models in `status.py`. `settings.py`,
`locations.py` and `projects.py` say where and for whom it runs.
"""
