"""Keys, blob stores and the SQL index."""
