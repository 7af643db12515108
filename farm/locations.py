"""Where a cache lies, from `--store`, `--db` and FARM_HOME."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from farm import settings
from farm.errors import UsageError

_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Locations:
    store: Path
    index: Path


def locate(store: str | None = None, database: str | None = None) -> Locations:
    """The index lies in the store's folder unless told otherwise. No message repeats a URL, which may hold a secret."""
    if store and store.startswith("file://"):
        store = unquote(urlsplit(store).path)
    if store and "://" in store:
        raise UsageError(f"--store: {store.partition('://')[0]}:// is not supported. Give a folder.")
    root = (Path(store).expanduser() if store else settings.home()).absolute()
    if not database:
        return Locations(root, root / "index.sqlite")
    path = database.removeprefix(_SQLITE)
    if "://" in path or path in ("", ":memory:"):
        raise UsageError(f"--db: this {database.partition('://')[0]}:// URL is not supported. Write {_SQLITE}PATH.")
    return Locations(root, Path(path).expanduser().absolute())
