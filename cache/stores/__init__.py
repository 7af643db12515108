"""Object stores, which hold blobs and entry records: a folder, an S3 bucket, or one laid over another."""
