"""Works out where the store and the index are, from `--store`, `--db` and FARM_HOME.

No message here repeats a URL, since that may hold a secret.
"""

import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from cache.keys import key_of
from farm.errors import UsageError
from farm.spec.settings import Settings

_SQLITE = "sqlite:///"
_POSTGRESQL = ("postgresql", "postgres", "postgresql+psycopg")


@dataclass(frozen=True)
class Locations:
    # This is an s3:// URL, or a folder's absolute path.
    store: str
    # This is the path of a SQLite file, or a PostgreSQL URL.
    index: Path | str = field(repr=False)


def anchored(path: Path) -> Path:
    """Make a path absolute. A relative one stays where it first was, however the working folder changes later."""
    return _absolute(path.expanduser())


@functools.cache
def _absolute(path: Path) -> Path:
    return path.absolute()


def locate(settings: Settings) -> Locations:
    """Resolve the settings. By default a folder holds its own index, and a bucket gets one in FARM_HOME."""
    home = anchored(settings.home)
    store = _locate_store(settings.store.strip()) if settings.store else str(home)
    if settings.db:
        return Locations(store, _locate_index(settings.db.get_secret_value().strip()))
    if "://" not in store:
        return Locations(store, Path(store, "index.sqlite"))
    # Two services may each have a bucket of this name, and they must not share an index.
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    return Locations(store, home / f"index-{key_of({'store': store, 'endpoint': endpoint})[:16]}.sqlite")


def _locate_store(given: str) -> str:
    scheme, is_url, rest = given.partition("://")
    if is_url and scheme.lower() == "s3":
        if not re.fullmatch(r"[\w.-]+(/[^?#]*)?", rest) or {".", ".."} & set(rest.split("/")):
            raise UsageError("--store: write s3://BUCKET/PREFIX. Credentials and the endpoint go in AWS_ variables.")
        return "s3://" + "/".join(filter(None, rest.split("/")))
    if is_url and scheme != "file":
        raise UsageError(f"--store: {_scheme_of(given)} is not supported. Give a folder, or s3://BUCKET/PREFIX.")
    return str(anchored(Path(unquote(urlsplit(given).path) if is_url else given)))


def _locate_index(given: str) -> Path | str:
    if given.partition("://")[0].lower() in _POSTGRESQL and "://" in given:
        return given
    path = given.removeprefix(_SQLITE)
    # Another database's URL, or a connection string, must not become the name of a SQLite file.
    if re.search(r"://|:.*@|password=", path) or path in ("", ":memory:"):
        forms = f"{_SQLITE}PATH or postgresql://USER:PASSWORD@HOST/NAME"
        raise UsageError(f"--db: {_scheme_of(given)} is not supported. Write {forms}.")
    return anchored(Path(path))


def _scheme_of(url: str) -> str:
    return f"this {scheme[0]} URL" if (scheme := re.match(r"[\w+]+://", url)) else "this form"
