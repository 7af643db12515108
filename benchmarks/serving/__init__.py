"""Blobs over HTTP, beside nginx on the same files: small GETs, hot and spread, small PUTs, and 1 GiB up and down."""
