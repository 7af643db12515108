"""Records what a Python program reads from outside itself, so that its results can be reused for as long as that holds.

A dependency is a kind, a subject and what was observed of it, such as `("file", "/src/tiles.py", DIGEST)`. The child
process records them, and the client observes each again before it trusts an earlier answer.
"""

import contextlib
import functools
import hashlib
import os
import site
import stat
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

Dependency = Sequence[str]
# What another program, another machine or a native library will answer cannot be observed again.
_UNTRACEABLE = (
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.fork",
    "os.posix_spawn",
    "socket.",
    "ctypes.dlopen",
    "sqlite3.connect",
)
_stat = os.stat


@functools.cache
def site_folders() -> tuple[str, ...]:
    return (*site.getsitepackages(), site.getusersitepackages())


@functools.cache
def _installed_prefixes() -> tuple[str, ...]:
    return tuple(f"{each}/" for each in (*site_folders(), *map(sysconfig.get_path, ("stdlib", "platstdlib"))))


def is_installed(path: str) -> bool:
    return f"{path}/".startswith(_installed_prefixes())


def _digest(value: object) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else ascii(value).encode()).hexdigest()


def observe(kind: str, subject: str, environment: Mapping[str, str]) -> str:
    """Return text that changes if the subject does. It is a digest wherever the subject might hold a secret."""
    if kind in ("variable", "environment"):
        return _digest(environment.get(subject) if kind == "variable" else sorted(environment.items()))
    try:
        if kind == "listing":
            return _digest(sorted(set(os.listdir(subject)) - {"__pycache__"}))  # noqa: PTH208
        if kind == "module":
            # Only the entries that an import of this name could find count, so a build's own output does not.
            folder, name = os.path.split(subject)
            found = sorted(each for each in os.listdir(folder) if each.partition(".")[0] == name)  # noqa: PTH208
            return ascii([found, name in found and observe("status", f"{subject}/__init__.py", environment)])
        status = _stat(subject)
        if not stat.S_ISREG(status.st_mode):
            return f"type {stat.S_IFMT(status.st_mode)}"
        if kind == "status":
            return f"{status.st_size} bytes"
        # Installed packages have gigabytes. No program can write a file and keep the time of its inode's last change.
        if is_installed(subject):
            return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
        return _digest(Path(subject).read_bytes())
    except (OSError, ValueError):
        return "absent"


def still_hold(dependencies: Iterable[Dependency], environment: Mapping[str, str]) -> bool:
    return all(observe(kind, subject, environment) == seen for kind, subject, seen in dependencies)


class Recorder:
    """Making one starts the recording, which lasts for the life of the process."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], str] = {}
        self._environment = dict(os.environ)
        self._is_paused = self._is_untraceable = False
        self._watch_environment()
        self._watch_imports()
        self._watch_stat()
        sys.addaudithook(self._on_event)

    def dependencies(self) -> list[Dependency] | None:
        """Return all that has been read so far, or None if some of it cannot be observed again."""
        for module in list(sys.modules.values()):
            # A lazy module would take any other way of asking as a reason to import more.
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                self._note("file", object.__getattribute__(module, "__dict__")["__file__"])
        for folder in site_folders():
            self._note("listing", folder)
            with self.paused():
                path_files = list(Path(folder).glob("*.pth"))
            for path in path_files:
                self._note("file", path)
        return None if self._is_untraceable else [(*subject, seen) for subject, seen in self._seen.items()]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """Note where an import looks, since a new file there would take the place of what it finds now."""
        for folder in sys.path if path is None else path:
            if isinstance(folder, str) and is_installed(folder):
                self._note("listing", folder)
            elif isinstance(folder, str):
                self._note("module", Path(folder, name.rpartition(".")[2]))
                if folder.endswith((".zip", ".egg", ".whl")):
                    self._note("file", folder)

    def _note(self, kind: str, subject: Any) -> None:
        if self._is_paused or not isinstance(subject, str | bytes | os.PathLike):
            return
        with self.paused():
            name = subject if kind in ("variable", "environment") else str(Path(os.fsdecode(subject)).absolute())
            # The first observation is kept, since it was made before the program read the subject.
            if (kind, name := str(name)) not in self._seen:
                self._seen[kind, name] = seen = observe(kind, name, self._environment)
                # A device or a pipe gives other bytes each time.
                self._is_untraceable |= kind == "file" and seen.startswith("type") and not Path(name).is_dir()

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_paused:
            return
        if event == "open" and not isinstance(path := arguments[0], int):
            is_read = arguments[2] & os.O_ACCMODE != os.O_WRONLY and not (name := os.fsdecode(path)).endswith(".pyc")
            if is_read and (is_installed(name) or not _is_in_library_import()):
                self._note("file", name)
        elif event in ("os.listdir", "os.scandir"):
            # `find_spec` has a finer record of what an import lists.
            if "importlib._bootstrap" not in sys._getframe(1).f_code.co_filename and not _is_in_library_import():
                self._note("listing", arguments[0] or ".")
        elif event.startswith(_UNTRACEABLE) and not _is_in_library_import():
            self._is_untraceable = True

    def _watch_environment(self) -> None:
        note, plain = self._note, type(os.environ)

        def get_item(environment: Any, name: Any) -> Any:
            note("variable", os.fsdecode(name))
            return plain.__getitem__(environment, name)

        def iterate(environment: Any) -> Any:
            if not _is_in_library_import():
                note("environment", "")
            return plain.__iter__(environment)

        watched = type(plain.__name__, (plain,), {"__getitem__": get_item, "__iter__": iterate})
        os.environ.__class__ = os.environb.__class__ = watched

    def _watch_imports(self) -> None:
        cached_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if is_installed(loader.path):
                return cached_code(loader, name)
            # Python trusts bytecode whose source has the same size and was written in the same second.
            self._note("file", loader.path)
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]
        sys.meta_path.insert(0, self)

    def _watch_stat(self) -> None:
        """Asking whether a file exists raises no audit event."""

        def watched(ask: Any) -> Any:
            def status(path: Any, *arguments: Any, **keywords: Any) -> Any:
                if not self._is_paused and not _is_in_library_import():
                    self._note("status", path)
                return ask(path, *arguments, **keywords)

            return status

        os.stat, os.lstat, os.access = map(watched, (os.stat, os.lstat, os.access))


def _is_in_library_import() -> bool:
    """Return whether the innermost module that is being imported is an installed one.

    PyTorch and its like inspect the machine as they load, in ways that never repeat, and no kernel's IR comes of that.
    """
    frame = sys._getframe(1)
    while frame.f_back and not (frame.f_code.co_name == "<module>" and frame.f_code.co_filename.startswith("/")):
        frame = frame.f_back
    return frame.f_code.co_name == "<module>" and is_installed(frame.f_code.co_filename)
