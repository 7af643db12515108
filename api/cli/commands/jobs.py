"""`farm jobs` and `farm cancel`, which list and cancel a server's jobs."""

from typing import TYPE_CHECKING, Annotated

import typer

from api.cli import flags
from api.cli.output import print_json, print_table
from api.cli.progress import counts
from farm.errors import UsageError
from farm.spec.reports import printable
from farm.spec.settings import Settings
from farm.spec.status import JobState

if TYPE_CHECKING:
    from farm.client.client import Client


def list_jobs(
    job: Annotated[str | None, typer.Argument(help="Show the job whose id starts so, with its failures.")] = None,
    state: Annotated[JobState | None, typer.Option(help="Only jobs in this state.")] = None,
    submitter: Annotated[str | None, typer.Option(help="Only the jobs of the token with this name.")] = None,
    limit: Annotated[int, typer.Option(min=1)] = 20,
    server: flags.Server = None,
    as_json: flags.Json = False,
) -> None:
    """List a server's jobs, newest first."""
    with _client(server) as client:
        status = client.job(job.strip().lower()) if job else None
        found = [status] if status else client.jobs(state=state, submitter=submitter, limit=limit)
    if as_json:
        print_json(status or {"jobs": found})
        return
    columns = ("id", "state", "shards", "hits", "compiled", "failed", "priority", "submitter", "created_at", "delay")
    print_table(columns, ([getattr(each, column) for column in columns] for each in found))
    for result in status.results if status else ():
        if result.error:
            print(f"\n{printable(result.error)}\n  (for {result.target})")


def cancel(
    jobs: Annotated[list[str], typer.Argument(help="Ids, or the first digits of each.")], server: flags.Server = None
) -> None:
    """Cancel jobs. What has finished stays in the cache."""
    with _client(server) as client:
        for job in jobs:
            summary = client.cancel(job.strip().lower())
            outcome = "is cancelled" if summary.state == "cancelled" else f"had already {summary.state}"
            print(f"{summary.id} {outcome}: {counts(summary)}")


def _client(server: str | None) -> "Client":
    from farm.client.client import Client

    settings = Settings.read(server=server)
    if not settings.server:
        raise UsageError("jobs live on a server: give --server URL, or set FARM_SERVER")
    return Client(settings.server, settings.plain_token)
