"""What can go wrong in the cache."""

import errno
import re


class CacheError(Exception):
    """The store or the index cannot be used. The message names which, and why, and holds no secret."""

    def __init__(self, message: str) -> None:
        # Drivers quote the URLs that they failed on.
        super().__init__(re.sub(r"//[^/\s]*@", "//", " ".join(message.split())))


class Outage(CacheError):
    """It does not answer, which may pass."""


class Unwritable(CacheError):
    """It cannot be written, though it may still be read."""


class DiskFull(Unwritable):
    pass


class Locked(Outage, Unwritable):
    """Another process holds SQLite's lock, and does not let go."""


def error_for(error: OSError) -> type[CacheError]:
    # A process or a machine that is short of descriptors or memory says nothing about the store, and it passes.
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN):
        return Outage
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull
    return Unwritable if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG) else CacheError


class MissingBlob(Exception):
    """A blob is absent, or does not match its digest. The entries that needed it are misses from now on."""
