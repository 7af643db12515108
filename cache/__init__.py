"""The content-addressed cache: keys, an object store, and a SQL index over that store.

A blob is a byte string named by its SHA-256. An entry maps a key to the blobs of one result. Start with `Cache` in
`entries.py`, which joins `stores/` and `index/`. It adds rows through `indexing.py`, and deletes them through
`removal.py`. `places.py` and `relocation.py` track what is in a bucket's packs. `maintenance/` evicts, purges, verifies
and reindexes. `blob_service/` moves blobs for a server.
"""
