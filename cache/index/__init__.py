"""The SQL index, in SQLite or PostgreSQL. Besides the cache's entries, it holds jobs, the queue and tokens.

Start with the tables in `schema.py` and the transactions in `database.py`. `bulk.py` has the batch statements.
"""
