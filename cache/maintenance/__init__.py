"""Looking after a cache: its size, its health and its index. All of it is safe while builds run."""
