"""Authentication and authorization: finds a request's token, and checks that it has the scope that the route needs."""

import base64
import contextlib
import functools
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Request
from starlette.exceptions import HTTPException

from cache.records import TOOL_NAMESPACES
from farm.client.transport import is_loopback
from farm.serving.tokens import ANYBODY, Caller, Keyring

HEALTH_PATH = "/healthz"
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="kernel-farm", Bearer realm="kernel-farm"'}
_READING_METHODS = ("GET", "HEAD", "OPTIONS", "PROPFIND")
TOOL_PATHS = tuple(f"/{name}/" for name in TOOL_NAMESPACES)
# A running program loads these entries as code, and any user of a machine can reach its loopback. So even a server that
# has no tokens withholds these scopes.
_NEVER_ANONYMOUS = ("cache-write:inductor", "cache-write:jax")

# The dashboard's paths start with one of these. It also accepts a session cookie, so it admits visitors itself.
_PAGES = frozenset({"", "cache", "files", "jobs", "pulse", "sign-in", "sign-out", "static", "submit", "workers"})


def is_page(path: str) -> bool:
    """Return whether a path belongs to the dashboard."""
    return path[1:].partition("/")[0] in _PAGES


def needed_scope(method: str, path: str) -> str:
    """Return the scope that a request needs. One that writes to a path that is not named here needs `admin`."""
    if method in _READING_METHODS or path in ("/v1/cache/lookup", "/v1/cache/explain"):
        return "read"
    # A hold does no more than repeated lookups would.
    if path.startswith("/v1/holds/"):
        return "read"
    if path.startswith(TOOL_PATHS):
        return f"cache-write:{path.split('/')[1]}"
    return "submit" if path.startswith(("/v1/jobs", "/v1/links", "/v1/blobs/")) else "admin"


def is_delivery(method: str, path: str) -> bool:
    """Return whether a successful response of the application sends a result, or names some that may be fetched."""
    return path == "/v1/cache/lookup" or (method == "GET" and path.startswith("/files/"))


def admit(keyring: Keyring, method: str, path: str, headers: Mapping[bytes, bytes]) -> Caller | None:
    """Return the caller, or raise a 401 or a 403.

    A server that has never had a token admits anybody on loopback, for any scope but `_NEVER_ANONYMOUS`. On any other,
    the health check and the dashboard get their caller whatever its scopes, or None without a valid token, and decide
    for themselves what to show.
    """
    host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
    # A browser sends any page's requests to loopback, and adds the Basic credentials that it remembers.
    if origin is not None and origin.partition(b"://")[2] != host:
        raise HTTPException(403, "this server does not answer another site's pages")
    scope = needed_scope(method, path)
    if not keyring.is_locked:
        if not _names_loopback(host):
            raise HTTPException(403, "without tokens, this server answers only for localhost")
        if scope in _NEVER_ANONYMOUS:
            advice = f"make one with `farm token create NAME --scope {scope}`, and set FARM_TOKEN"
            raise HTTPException(401, f"writing to this cache needs a token: {advice}", _CHALLENGE)
        return ANYBODY
    secret = _secret_in(headers.get(b"authorization", b""))
    caller = keyring.caller(secret)
    if (caller and caller.may(scope)) or path == HEALTH_PATH or is_page(path):
        return caller
    if caller is None:
        detail = "the token is unknown or revoked" if secret else "send a token, as Bearer or as Basic's password"
        raise HTTPException(401, f"{detail}. The farm command takes it from FARM_TOKEN.", _CHALLENGE)
    advice = ". `farm build --read-only` and `--cached-only` do without it." if scope == "submit" else ""
    broad = scope.partition(":")[0]
    lacking = f"'{scope}'" if broad == scope else f"'{broad}' or '{scope}'"
    raise HTTPException(403, f"the token '{caller.name}' lacks the scope {lacking}{advice}")


@functools.lru_cache(maxsize=64)
def _names_loopback(host: bytes) -> bool:
    """Check a Host header, since a web page can reach loopback through a name of its own (DNS rebinding)."""
    with contextlib.suppress(ValueError):
        return is_loopback(urlsplit(f"//{host.decode()}").hostname or "")
    return False


def _secret_in(authorization: bytes) -> bytes:
    """Return the token in an Authorization header: Bearer's, or Basic's password or else its user name."""
    scheme, _, credentials = authorization.partition(b" ")
    if scheme.lower() == b"basic":
        with contextlib.suppress(ValueError):
            user, _, password = base64.b64decode(credentials).partition(b":")
            return password or user
    return credentials.strip() if scheme.lower() == b"bearer" else b""


async def _caller_of(request: Request) -> Any:
    return request.scope["caller"]


CurrentCaller = Annotated[Caller, Depends(_caller_of)]


def document_security(app: FastAPI) -> None:
    """Add the ways to authenticate to the OpenAPI document."""
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {name: {"type": "http", "scheme": name} for name in ("bearer", "basic")}
    # The empty requirement stands for a server without tokens.
    schema["security"] = [{"bearer": []}, {"basic": []}, {}]
