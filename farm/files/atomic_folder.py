"""Changes several files of a folder atomically, and leaves its other files alone.

The new state is put together in a clone beside the folder, from hard links, and the two are exchanged in one system
call. The original is then brought up to date out of sight and exchanged back, so that a shell or a bind mount inside it
stays valid.

A mount point, a network file system and a folder with a large tree in it allow no such exchange. There the files are
staged inside the folder and renamed one by one, under a journal with which the next writer completes the change. So a
reader can see half of a change there. Either way nothing is synced: this guards against a kill, not a loss of power.
"""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

# This maps each file's name to its new contents, or to None if the file is to be removed. A file that is too large to
# hold has a function instead, which creates it at the path that it is given. A name may have one slash, for a file in a
# subfolder. That subfolder is made for its first file, and removed with its last.
Change = bytes | Callable[[Path], None] | None
Changes = Mapping[str, Change]

_WORK, _JOURNAL = ".partial-folder", "journal"
# Cloning takes a system call for each file, and the folder might be somebody's whole project.
_MAX_CLONED = 10_000
_LOCK_SECONDS = 60
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def update_folder(folder: Path, plan: Callable[[], Changes]) -> None:
    """Apply the changes that `plan` returns, all or none, and create the folder if there are any.

    `plan` may read the folder. It is called again if another writer gets in between.
    """
    real = Path(os.path.realpath(folder))
    beside, inside = real.parent / f"{_WORK}-{hashlib.sha256(bytes(real)).hexdigest()[:16]}", real / _WORK
    try:
        # Entering a work folder completes or discards whatever a killed writer left in it.
        for leftover in filter(os.path.lexists, (inside, beside)):
            with _working_in(leftover):
                pass
        # The first plan is made without a lock, so that a build that changes nothing writes nothing.
        seen, changes = _listing(real), plan()
        if not changes:
            return

        def current_changes() -> Changes:
            current = changes if _listing(real) == seen else plan()
            if in_the_way := [name for name in current if (real / name).is_dir() and not (real / name).is_symlink()]:
                raise IsADirectoryError(errno.EISDIR, f"{in_the_way[0]} is a folder")
            for subfolder in {real / name.partition("/")[0] for name in current if "/" in name}:
                if subfolder.is_symlink() or (subfolder.exists() and not subfolder.is_dir()):
                    raise NotADirectoryError(errno.ENOTDIR, f"{subfolder.name} is a file or a link, and not a folder")
            return current

        real.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as locks:
            can_work_beside = _succeeds(lambda: locks.enter_context(_working_in(beside)))
            if can_work_beside and _swap(real, beside, current_changes()):
                return
            real.mkdir(exist_ok=True)
            with _working_in(inside):
                _stage(inside, current_changes())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None


def differing(folder: Path, wanted: Changes) -> Changes:
    """Return only the changes that would alter the folder, so that `make` sees no new files after an idle build."""

    def is_up_to_date(path: Path, data: Change) -> bool:
        if callable(data):
            return False
        with contextlib.suppress(OSError):
            return not os.path.lexists(path) if data is None else path.read_bytes() == data
        return False

    return {name: data for name, data in wanted.items() if not is_up_to_date(folder / name, data)}


def _listing(folder: Path) -> set[tuple[str, int, int]]:
    """Take a snapshot of the folder's entries, by which another writer's change can be noticed."""
    snapshot = set()
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name != _WORK:
                snapshot.add((entry.name, entry.inode(), entry.stat(follow_symlinks=False).st_mtime_ns))
    return snapshot


def _succeeds(step: Callable[[], object]) -> bool:
    """Run a step, and return False if this file system or folder does not allow it.

    A full disk or a stuck writer still raises, since it would stop the fallback too.
    """
    try:
        step()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ETIMEDOUT):
            raise
        return False
    return True


@contextlib.contextmanager
def _working_in(work: Path) -> Iterator[None]:
    """Create and lock an empty work folder. Its lock is what keeps two writers apart.

    Both entering and leaving call `_clear`, so leaving is what carries out a change that `_stage` has written.
    """
    descriptor = _lock(work)
    try:
        _clear(work)
        try:
            yield
        finally:
            _clear(work)
            with contextlib.suppress(OSError):
                work.rmdir()
    finally:
        # A process that was forked meanwhile shares the descriptor, so closing it would not be enough.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _lock(work: Path) -> int:
    """Create the work folder if need be, and return a descriptor that holds its lock."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(FileExistsError):
            work.mkdir()
        with contextlib.suppress(BlockingIOError, FileNotFoundError), contextlib.ExitStack() as on_failure:
            on_failure.callback(os.close, descriptor := os.open(work, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Some network file systems cannot lock a folder. One writer at a time still works there.
                if error.errno not in (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
            # The last holder removes the folder before it unlocks, so this may be the lock of a deleted one.
            if os.path.samestat(os.fstat(descriptor), work.stat()):
                on_failure.pop_all()
                return descriptor
        time.sleep(0.01)
    raise TimeoutError(errno.ETIMEDOUT, f"another process has been writing to it for {_LOCK_SECONDS} s")


def _clear(work: Path) -> None:
    """Empty a work folder. Complete a change that got as far as its journal, and discard any other."""
    if (journal := work / _JOURNAL).exists():
        for name in map(os.fsdecode, filter(None, journal.read_bytes().split(b"\0"))):
            if _stays_inside(work.parent, name):
                _remove(work.parent, name)
        # Subfolders go first, so that the files which list theirs come last.
        for staged in [*sorted((work / "new").glob("*/*")), *sorted((work / "new").iterdir())]:
            name = str(staged.relative_to(work / "new"))
            if not staged.is_dir() and _stays_inside(work.parent, name):
                (work.parent / name).parent.mkdir(exist_ok=True)
                staged.replace(work.parent / name)
        journal.unlink()
    shutil.rmtree(work / "new", ignore_errors=True)
    shutil.rmtree(work / "clone", ignore_errors=True)
    (work / "removals").unlink(missing_ok=True)


def _stays_inside(folder: Path, name: str) -> bool:
    """Return whether a name from a work folder, which anyone may have written, is of a file that may be changed."""
    parts = name.split("/")
    return len(parts) <= 2 and not {"", ".", ".."} & {*parts} and not (parts[1:] and (folder / parts[0]).is_symlink())


def _remove(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    if "/" in name:
        with contextlib.suppress(OSError):
            (folder / name).parent.rmdir()


def _stage(work: Path, changes: Changes) -> None:
    """Write the new files and then the journal, which lists the removals. `_clear` carries the change out."""
    _write(work / "new", changes)
    (work / "removals").write_bytes(b"\0".join(os.fsencode(name) for name in changes if changes[name] is None))
    (work / "removals").replace(work / _JOURNAL)


def _write(folder: Path, changes: Changes, like: Path | None = None) -> None:
    """Create a folder with the new files. With `like`, it first gets that folder's owner, mode and ACL."""
    folder.mkdir()
    if like:
        _copy_access(like, folder)
    for name, data in changes.items():
        if data is not None and "/" in name:
            (folder / name).parent.mkdir(exist_ok=True)
        if callable(data):
            data(folder / name)
        elif data is not None:
            (folder / name).write_bytes(data)


def _swap(folder: Path, work: Path, changes: Changes) -> bool:
    """Make the change by exchanging folders. Return False, having changed nothing, if that is not possible here."""
    new, clone = work / "new", work / "clone"
    if not folder.exists():
        _write(new, changes)
        return _succeeds(lambda: new.rename(folder))

    def prepare() -> None:
        _write(new, changes, like=folder)
        _clone(folder, clone, iter(range(_MAX_CLONED)))
        _apply(changes, new, clone)
        cloned.update(each.name for each in clone.iterdir())
        _exchange(clone, folder)

    cloned: set[str] = set()
    if not _succeeds(prepare):
        return False
    # The clone now stands in the folder's place and is complete, so an interruption from here on does no harm. The path
    # `clone` names the original.
    _apply(changes, new, clone)
    _exchange(clone, folder)
    for name in {each.name for each in clone.iterdir()} - cloned:
        # Somebody else made this file in the moment when the clone stood in.
        (clone / name).rename(folder / name)
    return True


def _apply(changes: Changes, new: Path, folder: Path) -> None:
    for name, data in changes.items():
        if data is None:
            _remove(folder, name)
        else:
            if "/" in name:
                (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).unlink(missing_ok=True)
            os.link(new / name, folder / name)


def _clone(folder: Path, clone: Path, allowance: Iterator[int]) -> None:
    """Copy a tree as hard links, taking one item of `allowance` for each entry."""
    clone.mkdir()
    with os.scandir(folder) as entries:
        for entry in entries:
            if next(allowance, None) is None:
                raise OSError(errno.E2BIG, "too many files")
            if entry.is_dir(follow_symlinks=False):
                _clone(Path(entry.path), clone / entry.name, allowance)
            else:
                os.link(entry.path, clone / entry.name, follow_symlinks=False)
    _copy_access(folder, clone)


def _copy_access(original: Path, copy: Path) -> None:
    """Copy a folder's owner, mode and ACL, which decide who may use it and the files that are made in it."""
    status = original.stat()
    if status.st_dev != copy.stat().st_dev or not os.access(original, os.W_OK):
        # A mount would move with the original, and a clone that cannot be written could not be removed.
        raise OSError(errno.EXDEV, "it cannot be cloned")
    os.chown(copy, status.st_uid, status.st_gid)
    shutil.copystat(original, copy)


def _exchange(first: Path, second: Path) -> None:
    if not (renameat2 := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
