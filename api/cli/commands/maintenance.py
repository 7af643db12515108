"""`farm cache stats`, `gc`, `verify`, `reindex` and `purge`, on a local cache or through a server."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from api.cli import flags
from api.cli.farm_choice import read_settings
from api.cli.output import counted, print_json, print_table
from cache.keys import DIGEST_PATTERN
from cache.records import NAMESPACES
from farm.errors import UsageError
from farm.spec.kernels import split_list
from farm.spec.locations import Locations, locate
from farm.spec.settings import MaintenanceSettings, format_size

if TYPE_CHECKING:
    from cache.entries import Cache
    from cache.removal import Removed
    from farm.cache_access.maintenance import LocalMaintenance
    from farm.client.maintenance import RemoteMaintenance

Outcome = TypeVar("Outcome")
app = typer.Typer(help="Look after a cache. All of these are safe while builds run.", no_args_is_help=True)


@app.command()
def stats(
    server: flags.Server = None, store: flags.Store = None, db: flags.Db = None, as_json: flags.Json = False
) -> None:
    """Show what the cache holds, and which toolchains and workers made it."""
    from farm.cache_access.unwritable_index import inspect_cache

    settings = read_settings(MaintenanceSettings, server=server, store=store, db=db)
    stored = _even_if_unwritable(settings, inspect_cache, lambda maintenance: maintenance.stats())
    if as_json:
        print_json(stored)
        return
    entries = counted(stored.entries, "entry", "entries")
    held = f"{entries}, {counted(stored.blobs, 'blob')} and {counted(stored.jobs, 'job')}"
    print(f"{held} in {format_size(stored.size)}")
    groups = {"namespace": stored.namespaces, "toolchain": stored.toolchains, "worker": stored.workers}
    for heading, counts in groups.items():
        if counts:
            print()
            print_table((heading, "entries"), counts.items())


@app.command()
def gc(
    max_size: flags.MaxSize = None,
    grace: flags.Grace = None,
    keep_jobs: flags.KeepJobs = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Prune old jobs, sweep orphans, and evict the least recently used entries beyond the budget."""
    from farm.cache_access.unwritable_index import make_room

    given = {"max_size": max_size, "grace": grace, "keep_jobs": keep_jobs}
    settings = read_settings(MaintenanceSettings, server=server, store=store, db=db, **given)
    # A server uses its own settings for the rest, so only those that were given as flags are passed on.
    overrides = {name: getattr(settings, name) for name, value in given.items() if value}
    done = _even_if_unwritable(settings, make_room, lambda maintenance: maintenance.gc(overrides))
    if as_json:
        print_json(done)
        return
    print(f"{_removed(done)} Pruned {counted(done.jobs, 'job')}. The cache holds {format_size(done.size)}.")
    if max_size and done.size > settings.max_size:
        print("That is over the budget: the rest was used within --grace, or a build still needs it.")


@app.command()
def verify(
    server: flags.Server = None, store: flags.Store = None, db: flags.Db = None, as_json: flags.Json = False
) -> None:
    """Read everything, and drop what is damaged. Exits with 1 if anything was."""
    with _open_maintenance(read_settings(MaintenanceSettings, server=server, store=store, db=db)) as maintenance:
        done = maintenance.verify()
    if as_json:
        print_json(done)
    else:
        for digest in done.bad_blobs:
            print(f"missing or damaged: the blob {digest}")
        for key in done.bad_records:
            print(f"written again: the record of {key}")
        checked = f"Checked {counted(done.blobs, 'blob')} and {counted(done.entries, 'entry', 'entries')}."
        dropped = f"Dropped {counted(done.dropped_entries, 'entry', 'entries')}, which the next build makes again."
        print(checked, dropped if done.bad_blobs else "All are whole.")
    raise typer.Exit(1 if done.bad_blobs or done.bad_records else 0)


@app.command()
def reindex(
    server: flags.Server = None, store: flags.Store = None, db: flags.Db = None, as_json: flags.Json = False
) -> None:
    """Bring the index in line with the store, such as after the database was lost."""
    settings = read_settings(MaintenanceSettings, server=server, store=store, db=db)
    with _open_maintenance(settings, pair_anew=True) as maintenance:
        done = maintenance.reindex()
    if as_json:
        print_json(done)
    else:
        unusable = f" {counted(done.unusable, 'object')} could not be used: gc removes them." if done.unusable else ""
        added = counted(done.added, "entry", "entries")
        print(f"Indexed {added}, and dropped {done.dropped:,} whose blobs are gone.{unusable}")


@app.command()
def purge(
    key: Annotated[list[str] | None, typer.Option(help="An entry's key.")] = None,
    worker: Annotated[list[str] | None, typer.Option(help="All that this HOST, or HOST:PID, compiled.")] = None,
    toolchain: Annotated[list[str] | None, typer.Option(help="All from this digest, or its first 8 digits.")] = None,
    namespace: Annotated[list[str] | None, typer.Option(help="All of one tool's, such as ccache.")] = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Remove the entries that match any of these. `farm cache stats` names the workers and toolchains."""
    from farm.cache_access.maintenance import NAMESPACE_PATTERN, TOOLCHAIN_PATTERN, WORKER_PATTERN
    from farm.cache_access.unwritable_index import purge_even_if_full

    keys = _checked(split_list(map(str.lower, key or ())), DIGEST_PATTERN, "--key takes 64 hexadecimal digits")
    workers = _checked(split_list(worker or ()), WORKER_PATTERN, "--worker takes HOST or HOST:PID")
    digits = split_list(map(str.lower, toolchain or ()))
    toolchains = _checked(digits, TOOLCHAIN_PATTERN, "--toolchain takes 8 to 64 hexadecimal digits")
    tools = split_list(map(str.lower, namespace or ()))
    namespaces = _checked(tools, NAMESPACE_PATTERN, f"--namespace takes {', '.join(NAMESPACES)}")
    settings = read_settings(MaintenanceSettings, server=server, store=store, db=db)
    chosen = {"keys": keys, "workers": workers, "toolchains": toolchains, "namespaces": namespaces}
    done = _even_if_unwritable(settings, purge_even_if_full, lambda maintenance: maintenance.purge(**chosen))
    if as_json:
        print_json(done)
    else:
        print(_removed(done))


@contextlib.contextmanager
def _open_maintenance(
    settings: MaintenanceSettings, pair_anew: bool = False
) -> Iterator["LocalMaintenance | RemoteMaintenance"]:
    from farm.cache_access.connections import open_cache, public_errors
    from farm.cache_access.maintenance import LocalMaintenance
    from farm.client.maintenance import RemoteMaintenance

    if settings.server:
        yield RemoteMaintenance(settings.server, settings.plain_token)
        return
    cache = open_cache(locate(settings), pair_anew=pair_anew)
    with public_errors(), contextlib.closing(cache.database):
        yield LocalMaintenance(cache, settings)


def _even_if_unwritable(
    settings: MaintenanceSettings,
    open_and_run: Callable[[Locations, Callable[["Cache"], Outcome]], Outcome],
    work: Callable[["LocalMaintenance | RemoteMaintenance"], Outcome],
) -> Outcome:
    """Do `work` on the server, or else on the local cache through `open_and_run`.

    That is one of the functions of `unwritable_index`, which decides what is done if the disk is full or read-only.
    """
    from farm.cache_access.connections import public_errors
    from farm.cache_access.maintenance import LocalMaintenance
    from farm.client.maintenance import RemoteMaintenance

    if settings.server:
        return work(RemoteMaintenance(settings.server, settings.plain_token))
    with public_errors():
        return open_and_run(locate(settings), lambda cache: work(LocalMaintenance(cache, settings)))


def _checked(values: list[str], pattern: str, rule: str) -> list[str]:
    """Return the values, or raise with `rule` if one does not match the pattern."""
    for value in values:
        if not re.fullmatch(pattern, value):
            raise UsageError(f"{rule}, not {value[:80]!r}")
    return values


def _removed(done: "Removed") -> str:
    what = f"{counted(done.entries, 'entry', 'entries')} and {counted(done.blobs, 'blob')}"
    return f"Removed {what}: {format_size(done.bytes)}."
