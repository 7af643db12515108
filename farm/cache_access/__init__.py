"""Opens and maintains the cache that the user's settings name. Start with `connections.py`."""
