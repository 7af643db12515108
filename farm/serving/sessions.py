"""Browser sessions. One stands for a token, so that the browser never keeps that, and ends if the token is revoked."""

import secrets

from sqlalchemy import delete, insert, select

from cache.index.database import Database
from cache.index.schema import sessions, tokens
from cache.keys import digest_of
from farm.serving.tokens import Caller

SESSION_SECONDS = 7 * 86400
# If a token has more sessions than this, its oldest are ended.
_MAX_SESSIONS = 256


def start_session(database: Database, token: bytes, replaced: str = "") -> str:
    """Start a session for a token that the caller has checked, and return the session's secret.

    The session that the browser held before, `replaced`, is ended.
    """
    secret, owner = secrets.token_hex(32), digest_of(token)
    latest = select(sessions.c.digest).where(sessions.c.token == owner).order_by(sessions.c.expires_at.desc())
    # The offset is one short of the limit, to leave room for the new session.
    is_surplus = sessions.c.digest.in_(latest.offset(_MAX_SESSIONS - 1).correlate(None))
    with database.writing() as connection:
        now = database.clock()
        connection.execute(delete(sessions).where(sessions.c.digest == digest_of(replaced.encode())))
        connection.execute(delete(sessions).where((sessions.c.expires_at < now) | is_surplus))
        row = {"digest": digest_of(secret.encode()), "token": owner, "expires_at": now + SESSION_SECONDS}
        connection.execute(insert(sessions).values(row))
    return secret


def find_session(database: Database, secret: str) -> Caller | None:
    """Return who a session belongs to, or None if it is unknown, has expired or its token is revoked."""
    query = select(tokens.c.name, tokens.c.scopes).join(sessions).where(sessions.c.digest == digest_of(secret.encode()))
    with database.reading() as connection:
        is_live = (sessions.c.expires_at > database.clock()) & tokens.c.revoked_at.is_(None)
        found = connection.execute(query.where(is_live)).first()
    return Caller(found.name, frozenset(found.scopes)) if found else None


def end_session(database: Database, secret: str) -> None:
    with database.writing() as connection:
        connection.execute(delete(sessions).where(sessions.c.digest == digest_of(secret.encode())))
