"""What can go wrong in the cache."""


class CacheError(Exception):
    """The store or the index cannot be used. The message names which, and why."""


class MissingBlob(Exception):
    """A blob is absent, or does not match its digest. The entries that needed it are misses from now on."""
