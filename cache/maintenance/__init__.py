"""The operations behind `farm cache`, one to a file. All of them are safe while builds run.

Start with `garbage_collection.py`. `reindex.py` rebuilds the index from the store, and `repack.py` frees the dead
members of a bucket's packs.
"""
