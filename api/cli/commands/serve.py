"""`farm serve`: its flags. The server itself is `api.server`."""

from typing import Annotated

import typer

from api.cli import flags
from farm.spec.settings import ServerSettings


def serve(
    context: typer.Context,
    host: Annotated[str | None, typer.Option(help="Any but loopback needs tokens. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="0 takes any free port. Default: 8080.")] = None,
    workers: Annotated[
        int | None, typer.Option(help="The most to run. Default: the cores, or 1,024 with --ray.")
    ] = None,
    ray: Annotated[str | None, typer.Option(help="Join the Ray cluster whose head is at this HOST:PORT.")] = None,
    store: flags.Store = None,
    db: flags.Db = None,
    max_size: flags.MaxSize = None,
    max_blob_size: Annotated[str | None, typer.Option(help="The largest upload. Default: 16GiB.")] = None,
    grace: flags.Grace = None,
    keep_jobs: flags.KeepJobs = None,
    max_queued: Annotated[int | None, typer.Option(help="Unfinished shards to accept. Default: 1,000,000.")] = None,
    log_level: Annotated[str | None, typer.Option(help="debug, info, warning or error. Default: info.")] = None,
) -> None:
    """Serve builds over REST. Each flag can also be set as a variable, such as FARM_MAX_SIZE."""
    settings = ServerSettings.read(**context.params)
    from api.server import run_server

    run_server(settings)
