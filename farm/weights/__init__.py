"""Finds a source's weights on the client, in weight files, in arrays and in the source itself, and hashes them.

Start at `sources.py`. Nothing here holds more than a bounded part of a file in memory, or imports MLIR.
"""
