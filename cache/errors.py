"""The errors of the cache. Their classes tell a caller whether to wait, to do without writing, or to give up."""

import errno
import re


class CacheError(Exception):
    """The store or the index cannot be used. The message names which, and why, and holds no secret."""

    def __init__(self, message: str) -> None:
        # Client libraries quote the URLs that they failed on, so any user name and password is cut out.
        super().__init__(re.sub(r"//[^/\s]*@", "//", " ".join(message.split())))


class Outage(CacheError):
    """The store or the index does not answer, and may do so again later."""


class BeingEvicted(Outage):
    """Some of a write's objects were being deleted all the while. Whatever did not need those has been stored."""


class Unwritable(CacheError):
    """The store or the index cannot be written, though it may still be read."""


class DiskFull(Unwritable):
    """There is no room, or a quota is used up."""


class Locked(Outage, Unwritable):
    """Another process holds SQLite's write lock and makes no progress."""


def error_for(error: OSError) -> type[CacheError]:
    """Choose the class of error that describes a failed system call."""
    # A shortage of descriptors or memory says nothing about the store, and it passes.
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN):
        return Outage
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull
    return Unwritable if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG) else CacheError


class MissingBlob(Exception):
    """A blob is absent, or does not match its digest. The entries that needed it are misses from now on."""
