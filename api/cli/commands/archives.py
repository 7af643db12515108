"""`farm cache export` and `farm cache import`, which move a cache's entries through a ZIP file."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from api.cli import flags
from api.cli.farm_choice import FarmChoice, read_settings
from api.cli.output import counted, print_json
from api.cli.overwrite_checks import ARCHIVE
from farm.errors import UsageError
from farm.project.manifest import read_manifest
from farm.spec.locations import Locations, locate
from farm.spec.settings import MaintenanceSettings, Settings, format_size

File = Annotated[Path, typer.Argument(dir_okay=False, help="The archive, a ZIP file.")]


def export_cache(
    file: File,
    manifest: Annotated[Path | None, typer.Option(help="Only what this manifest needs.")] = None,
    with_sources: Annotated[
        bool, typer.Option("--with-sources", help="Add the kernels' sources, for `farm explain` and the dashboard.")
    ] = False,
    targets: flags.Targets = None,
    server: flags.Server = None,
    store: flags.Store = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Write the cache into one archive. Exits with 1 if anything had to be left out."""
    from farm.archives.exporter import export_archive
    from farm.cache_access.connections import public_errors
    from farm.cache_access.unwritable_index import inspect_cache

    if not manifest and (server or targets):
        raise UsageError("--server and -t need --manifest. For all of a server's cache, give its --store and --db.")
    ARCHIVE.check_replaceable(file)
    farm_choice = FarmChoice.from_flags(server, store, db)
    # None stands for every key. A shard has no key if its source does not parse.
    keys, unkeyed = None, 0
    if manifest:
        kernels = read_manifest(manifest, targets or ())
        with farm_choice.open() as farm:
            results = farm.look_up(kernels, with_metadata=True).results
            # The archive is always written from a local cache, so a server's hits are first downloaded into it.
            farm.fetch([result for result in results if result.metadata])
        keys, unkeyed = [result.key for result in results if result.key], sum(not result.key for result in results)
        locations = locate(farm_choice.settings)
    else:
        locations = _locate_without_server(farm_choice.settings)
        if "://" not in locations.store and not Path(locations.store).is_dir():
            raise UsageError(f"there is no cache in {locations.store}")
    with public_errors():
        done = inspect_cache(locations, lambda cache: export_archive(cache, file, keys, with_sources=with_sources))
    if left_out := len(done.left_out) + unkeyed:
        print(f"Left out {counted(left_out, 'entry', 'entries')}: not in the cache, or damaged.", file=sys.stderr)
    if as_json:
        print_json(done)
    else:
        entries = counted(done.entries, "entry", "entries")
        print(f"Wrote {entries} from {locations.store} to {file}: {format_size(done.bytes)}.")
    raise typer.Exit(1 if left_out else 0)


def import_cache(
    file: File,
    max_size: flags.MaxSize = None,
    store: flags.Store = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Check an archive, and add its entries to the cache. For a server's cache, give its --store and --db."""
    from farm.archives.importer import import_archive
    from farm.archives.reader import Archive
    from farm.cache_access.connections import open_cache, public_errors

    settings = read_settings(MaintenanceSettings, server=None, store=store, db=db, max_size=max_size)
    with public_errors(), contextlib.closing(Archive(file, settings)) as archive:
        cache = open_cache(locations := _locate_without_server(settings))
        with contextlib.closing(cache.database):
            done = import_archive(cache, archive)
    if as_json:
        print_json(done)
    else:
        print(f"Added {counted(done.added, 'entry', 'entries')}. {locations.store} had {done.present:,} already.")


def _locate_without_server(settings: Settings) -> Locations:
    if settings.server:
        print("FARM_SERVER is not used here. For a server's cache, give its --store and --db.", file=sys.stderr)
    return locate(settings)
