"""`farm token create`, `revoke` and `list`. They work on the index itself, so the first token needs no server."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from api.cli import flags
from api.cli.output import print_json, print_table
from farm.spec.kernels import split_list
from farm.spec.locations import locate
from farm.spec.settings import Settings

if TYPE_CHECKING:
    from cache.index.database import Database

app = typer.Typer(help="Create, list and revoke a server's tokens.", no_args_is_help=True)
Name = Annotated[str, typer.Argument(help="Jobs are listed, and workers are shared, under this name.")]


@app.command()
def create(
    name: Name,
    scopes: Annotated[
        list[str],
        typer.Option(
            "--scope", "--scopes", "-s", help="read, submit, priority, cache-write[:TOOL] or admin. All may read."
        ),
    ],
    store: flags.Store = None,
    db: flags.Db = None,
) -> None:
    """Print a new token. From the first one on, the server wants a token with every request."""
    from farm.serving.tokens import create_token

    with _change_tokens(store, db) as database:
        secret = create_token(database, name, split_list(scopes))
    print(secret)
    print(f"The token '{name}' is for servers on {database.name}. It cannot be shown again.", file=sys.stderr)


@app.command()
def revoke(name: Name, store: flags.Store = None, db: flags.Db = None) -> None:
    """Revoke a token. When this returns, no server takes it."""
    from farm.serving.tokens import revoke_token

    with _change_tokens(store, db) as database:
        revoke_token(database, name)
    print(f"Revoked '{name}'.")


@app.command("list")
def show(store: flags.Store = None, db: flags.Db = None, as_json: flags.Json = False) -> None:
    """List the tokens' names and scopes."""
    from farm.serving.tokens import list_tokens

    with _open_index(store, db) as database:
        found = list_tokens(database)
    if as_json:
        print_json({"tokens": found})
    else:
        rows = ([each.name, ",".join(each.scopes), each.created_at, each.revoked_at] for each in found)
        print_table(("name", "scopes", "created", "revoked"), rows)


@contextlib.contextmanager
def _open_index(store: str | None, db: str | None) -> Iterator["Database"]:
    from farm.cache_access.connections import open_database, public_errors

    locations = locate(Settings.read(store=store, db=db))
    with public_errors(), contextlib.closing(open_database(locations, is_durable=True)) as database:
        yield database


@contextlib.contextmanager
def _change_tokens(store: str | None, db: str | None) -> Iterator["Database"]:
    """Open the index, and afterwards wait until every server has had to read the tokens again."""
    from farm.serving.tokens import FRESH_SECONDS

    with _open_index(store, db) as database:
        yield database
    time.sleep(FRESH_SECONDS)
