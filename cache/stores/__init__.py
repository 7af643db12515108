"""Object stores, which hold blobs and entry records: a folder, an S3 bucket, or one laid over another.

Start with the interface in `store.py`. In a bucket, small objects share `packs.py`, and `unpacking.py` reads them by
name. To add a kind of store, subclass `Store`, open its URL in `urls.py`, and accept its scheme in
`farm/spec/locations.py`, which refuses any `--store` that it does not know.
"""
