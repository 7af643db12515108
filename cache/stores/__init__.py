"""Object stores, which hold blobs and entry records: a folder, an S3 bucket, or one laid over another.

Start with the interface in `store.py`. To add a kind of store, subclass `Store` and give it a URL in `urls.py`.
"""
