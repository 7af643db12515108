"""Access tokens and their scopes. Each has 256 random bits, so a plain SHA-256 is all that the index needs to keep."""

import re
import secrets
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import insert, select, update

from cache.index.database import Database
from cache.index.schema import tokens
from cache.keys import digest_of
from cache.records import TOOL_NAMESPACES
from farm.errors import UsageError
from workers.spec.spelling import suggest

SCOPES = ("read", "submit", "priority", "cache-write", *(f"cache-write:{name}" for name in TOOL_NAMESPACES), "admin")
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.@+-]{0,63}$"
# A server trusts its copy of the tokens for this long, so a revoked token stops working within this time.
FRESH_SECONDS = 1


@dataclass(frozen=True)
class Caller:
    """Who makes a request: a token's name and its scopes."""

    name: str
    scopes: frozenset[str]

    def may(self, scope: str) -> bool:
        """Return whether the caller has a scope. Any token may read, since no other right is of use without that.

        A scope includes the narrower ones after its colon, so `cache-write` includes `cache-write:jax`.
        """
        return scope == "read" or not self.scopes.isdisjoint({scope, scope.partition(":")[0], "admin"})

    def granted_priority(self, wanted: int) -> int:
        """Return the priority that a job gets. Without the scope `priority`, that is at most the default."""
        return wanted if self.may("priority") else min(wanted, 0)

    def may_cancel(self, submitter: str) -> bool:
        return self.may("submit" if submitter == self.name else "admin")


# This is every caller of a farm that has never had a token.
ANYBODY = Caller("anonymous", frozenset({"admin"}))


@dataclass(frozen=True)
class TokenRecord:
    name: str
    scopes: list[str]
    created_at: datetime
    revoked_at: datetime | None


def create_token(database: Database, name: str, scopes: Iterable[str]) -> str:
    """Create a token and return its secret, which cannot be recovered later."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise UsageError("a token's name has up to 64 letters, digits and _.@+-, and starts with a letter or a digit")
    if not (wanted := {scope.lower().replace("_", "-") for scope in scopes}):
        raise UsageError(f"a token needs a scope: {', '.join(SCOPES)}")
    for scope in wanted - set(SCOPES):
        raise UsageError(f"unknown scope {scope[:80]!r}. {suggest(scope, SCOPES, f'''Use {', '.join(SCOPES)}.''')}")
    secret = f"farm_{secrets.token_hex(32)}"
    with database.writing() as connection:
        if connection.scalar(select(tokens.c.name).where(tokens.c.name == name, tokens.c.revoked_at.is_(None))):
            raise UsageError(f"there is a token named '{name}' already: revoke it, or choose another name")
        row = {"digest": digest_of(secret.encode()), "name": name, "scopes": sorted(wanted, key=SCOPES.index)}
        connection.execute(insert(tokens).values(**row, created_at=database.clock()))
    return secret


def revoke_token(database: Database, name: str) -> None:
    live = [each.name for each in list_tokens(database) if not each.revoked_at]
    if name not in live:
        # The message does not repeat the name, since the user may have given the token itself.
        raise UsageError(f"no token in use has that name. {suggest(name, live, '`farm token list` shows them.')}")
    with database.writing() as connection:
        revoking = update(tokens).where(tokens.c.name == name, tokens.c.revoked_at.is_(None))
        connection.execute(revoking.values(revoked_at=database.clock()))


def list_tokens(database: Database) -> list[TokenRecord]:
    with database.reading() as connection:
        rows = connection.execute(select(tokens).order_by(tokens.c.created_at)).all()
    return [
        TokenRecord(
            row.name,
            row.scopes,
            datetime.fromtimestamp(row.created_at, UTC),
            datetime.fromtimestamp(row.revoked_at, UTC) if row.revoked_at else None,
        )
        for row in rows
    ]


class Keyring:
    """A server's copy of the tokens, so that a request costs no query."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._reading = threading.Lock()
        self._callers: dict[str, Caller] = {}
        # This makes the copy stale, so that the call below reads it.
        self._read_at = -float(FRESH_SECONDS)
        # Tokens are required once the index has had one, even a revoked one. This process never unsets the flag, so an
        # index that is lost or emptied under a running server does not open it.
        self.is_locked = False
        self.refresh()

    @property
    def age(self) -> float:
        return time.monotonic() - self._read_at

    @property
    def is_fresh(self) -> bool:
        return self.age < FRESH_SECONDS

    @property
    def is_empty(self) -> bool:
        """Whether no token is in use. If all have been revoked, the keyring is both empty and locked."""
        return not self._callers

    def refresh(self, max_age: float = FRESH_SECONDS) -> None:
        """Read the tokens again if the copy is at least `max_age` seconds old."""
        with self._reading:
            if self.age < max_age:
                return
            started = time.monotonic()
            with self._database.reading() as connection:
                rows = connection.execute(select(tokens)).all()
            self._callers = {row.digest: Caller(row.name, frozenset(row.scopes)) for row in rows if not row.revoked_at}
            self.is_locked |= bool(rows)
            self._read_at = started

    def caller(self, secret: bytes) -> Caller | None:
        return self._callers.get(digest_of(secret))
