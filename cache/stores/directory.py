"""An object store in a folder. Paths are plain strings, since a build makes thousands and pathlib triples the cost."""

import contextlib
import ctypes
import functools
import io
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from cache.errors import error_for
from cache.stores.store import PIECE_BYTES, READ_BYTES, ListedObject, Store

# An object that cannot be linked into place is written under a name with this prefix, and then renamed.
PARTIAL = ".partial-"
# Past this many files, syncing the whole file system is the quicker way.
_MAX_SYNCED_ALONE = 4
# These are the types that `statfs` gives NFS, CIFS, SMB2, FUSE, Ceph and Lustre. On them, another machine's deletion
# takes a file away even from a process that has it open.
_SHARED_FILE_SYSTEMS = (0x6969, 0xFF534D42, 0xFE534D42, 0x65735546, 0x00C36400, 0x0BD00BD0)


class StagedFile(io.BufferedRandom):
    """A file without a name in a store's folder. `DirectoryStore.put` gives it one, and so copies nothing."""


class DirectoryStore(Store):
    """A store whose objects are files. The first write makes the folder, and until then the store reads as empty.

    Writes are atomic, but a power cut may tear one that was not flushed. That is safe because a torn blob fails its
    digest.
    """

    is_remote = False

    def __init__(self, root: Path) -> None:
        self.url = str(root)

    @property
    def is_shared(self) -> bool:
        """Whether the folder is on a file system that other machines may use, where any access may wait for long."""
        return _is_shared(self.url)

    def new_file(self) -> BinaryIO:
        """Open a file without a name, for an object that is not known until it has been written. Raise `OSError`."""
        try:
            return StagedFile(io.FileIO(os.open(self.url, os.O_RDWR | os.O_TMPFILE, 0o666), "r+"))
        except OSError:
            return tempfile.TemporaryFile(dir=self.url)

    def get_small(self, name: str, size: int) -> bytes | None:
        """Return the first `size` bytes of an object with three system calls, or None if it cannot be read."""
        try:
            return _read_start(f"{self.url}/{name}", size)
        except OSError:
            return None

    def put(self, objects: Mapping[str, bytes | BinaryIO]) -> None:
        with self._errors("write to"):
            for name, contents in objects.items():
                path = f"{self.url}/{name}"
                if not (isinstance(contents, bytes) and _write_unless_damaged(self.url, path, contents)):
                    _write_and_rename(path, contents)

    def flush(self, names: Collection[str]) -> None:
        with self._errors("write to"):
            if len(names) > _MAX_SYNCED_ALONE:
                with _descriptor(self.url) as root:
                    if ctypes.CDLL(None, use_errno=True).syncfs(root):
                        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
                return
            # A new file is durable only once the folders that name it have been synced too.
            for path in {part for name in names for part in (Path(name), *Path(name).parents)}:
                with contextlib.suppress(FileNotFoundError), _descriptor(f"{self.url}/{path}") as descriptor:
                    os.fsync(descriptor)

    def get(self, name: str) -> bytes | None:
        with self._errors("read from"):
            return _read(f"{self.url}/{name}")

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Iterator[bytes] | None]:
        with contextlib.ExitStack() as opened:
            pieces = None
            with self._errors("read from"), contextlib.suppress(FileNotFoundError):
                pieces = self._pieces(opened.enter_context(open(f"{self.url}/{name}", "rb", buffering=0)))
            yield pieces

    def open_file(self, name: str) -> BinaryIO | None:
        if not _is_shared(path := f"{self.url}/{name}"):
            with self._errors("read from"), contextlib.suppress(FileNotFoundError):
                return open(path, "rb")
        return None

    def known_missing(self, sizes: Mapping[str, int]) -> set[str]:
        return {name for name, size in sizes.items() if _size_of(f"{self.url}/{name}") != size}

    def find_missing(self, sizes: Mapping[str, int]) -> set[str]:
        return self.known_missing(sizes)

    def list(self, folder: str, digit: str) -> Iterator[ListedObject]:
        for second_digit in "0123456789abcdef":
            prefix = f"{folder}/{digit}{second_digit}"
            with self._errors("read from"), contextlib.suppress(FileNotFoundError):
                for name in os.listdir(f"{self.url}/{prefix}"):
                    with contextlib.suppress(FileNotFoundError):
                        status = os.stat(f"{self.url}/{prefix}/{name}")
                        yield ListedObject(f"{prefix}/{name}", status.st_size, status.st_mtime)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            with self._errors("delete from"), contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self.url}/{name}")

    def _pieces(self, file: BinaryIO) -> Iterator[bytes]:
        with self._errors("read from"):
            yield from iter(functools.partial(file.read, READ_BYTES), b"")

    @contextlib.contextmanager
    def _errors(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise error_for(error)(f"cannot {doing} the store {self.url}: {error.strerror}") from error


@contextlib.contextmanager
def _descriptor(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _is_shared(path: str) -> bool:
    # The type is the first word of a `struct statfs`, which is shorter than this array.
    status = (ctypes.c_ulong * 32)()
    return ctypes.CDLL(None).statfs(os.fsencode(path), status) == 0 and status[0] in _SHARED_FILE_SYSTEMS


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except FileNotFoundError:
        return None


def _size_of(path: str) -> int | None:
    """Return a file's size, or None on any error, so that a file which cannot be reached counts as missing."""
    try:
        return os.stat(path).st_size
    except OSError:
        return None


def _read_start(path: str, size: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, size)
    finally:
        os.close(descriptor)


def _write_unless_damaged(root: str, path: str, contents: bytes) -> bool:
    """Write a new file by linking, or find that it holds these bytes. Return False if it must be renamed into place.

    Renaming is needed for a damaged file, for the first in its folder, and on a file system without O_TMPFILE.
    """
    try:
        if os.access(path, os.F_OK):
            # The extra byte shows whether the file is too long.
            return _read_start(path, len(contents) + 1) == contents
        # Files that start in one folder get neighbouring inodes, so they are cheaper to create and to flush.
        descriptor = os.open(root, os.O_WRONLY | os.O_TMPFILE, 0o666)
        try:
            _write(descriptor, contents)
            _link(descriptor, path)
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return True


def _write_and_rename(path: str, contents: bytes | BinaryIO) -> None:
    folder = path.rpartition("/")[0]
    partial = f"{folder}/{PARTIAL}{os.urandom(8).hex()}"
    try:
        try:
            _create(partial, contents)
        except FileNotFoundError:
            if os.access(partial, os.F_OK):
                raise
            os.makedirs(folder, exist_ok=True)
            _create(partial, contents)
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def _create(path: str, contents: bytes | BinaryIO) -> None:
    if isinstance(contents, StagedFile):
        contents.flush()
        # Linking fails across file systems, without /proc, and for a file that has had a name and lost it.
        with contextlib.suppress(OSError):
            _link(contents.fileno(), path)
            return
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        for piece in (contents,) if isinstance(contents, bytes) else iter(lambda: contents.read(PIECE_BYTES), b""):
            _write(descriptor, piece)
    finally:
        os.close(descriptor)


def _write(descriptor: int, data: bytes) -> None:
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, memoryview(data)[written:])


def _link(descriptor: int, path: str) -> None:
    # Python follows the symbolic link only if it is given a folder's descriptor, which an absolute path ignores.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
