"""A cache, or a part of it, as one file."""
