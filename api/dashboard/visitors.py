"""Identifies a page's visitor by a token or a session cookie, and checks forms against cross-site request forgery."""

import hmac
import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData

from farm.serving.sessions import find_session
from farm.serving.tokens import Caller
from farm.spec.kernels import MAX_SOURCE_BYTES

COOKIE = "farm_session"
MAX_FILES = 1000


class NotSignedIn(Exception):
    """The request has no valid token or session. The application turns this into a redirect or a 401."""


@dataclass(frozen=True)
class Visitor:
    """Who is making one request for a page."""

    caller: Caller
    # This is the secret in the visitor's cookie, or None if they were identified without one.
    session: str | None = None
    # `api.dashboard.rendering` measures the cost of an update from this time.
    started: float = field(default_factory=time.perf_counter)

    @property
    def form_token(self) -> str:
        """The hidden value that a signed-in visitor's forms carry. It is empty, and unchecked, without a session.

        Another site can have the cookie sent, but cannot read this.
        """
        return hmac.new(self.session.encode(), b"form", "sha256").hexdigest() if self.session else ""

    def require(self, scope: str) -> None:
        if not self.caller.may(scope):
            raise HTTPException(403, f"the token '{self.caller.name}' lacks the scope '{scope}'")


async def _admit(request: Request) -> Visitor:
    # The middleware leaves its error here if the index was down when it tried to read the tokens.
    if error := request.scope.get("unread_tokens"):
        raise error
    caller, session = request.scope["caller"], None
    if not caller and (session := request.cookies.get(COOKIE)):
        caller = await run_in_threadpool(find_session, request.app.state.database, session)
    if not caller:
        raise NotSignedIn
    request.scope["visitor"] = visitor = Visitor(caller, session)
    return visitor


# Every page but the sign-in page must take a parameter of this type, since that is what checks access.
CurrentVisitor = Annotated[Visitor, Depends(_admit)]


async def read_form(request: Request, visitor: Visitor | None) -> FormData:
    """Read a posted form, and refuse it if it is from another site or lacks the visitor's form token.

    Routes call this and do not declare form parameters, which FastAPI would read before the visitor is admitted. The
    middleware has already checked the Origin header.
    """
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(403, "this server does not answer another site's pages")
    form = await request.form(max_files=MAX_FILES, max_part_size=MAX_SOURCE_BYTES)
    expected = visitor.form_token if visitor else ""
    if expected and not hmac.compare_digest(text_of(form, "form_token").encode(), expected.encode()):
        await form.close()
        raise HTTPException(403, "the form is from another site or an earlier sign-in: load the page again")
    return form


def text_of(form: FormData, name: str) -> str:
    """Return a form's field, or an empty string if it is missing or is a file."""
    return value if isinstance(value := form.get(name), str) else ""


def own_url(request: Request) -> str:
    """Return the server's URL as the browser knows it, which is https if a proxy in front handles TLS."""
    hints = (request.headers.get(name, "") for name in ("x-forwarded-proto", "origin", "referer"))
    return f"{'https' if next(filter(None, hints), '').startswith('https') else 'http'}://{request.url.netloc}"
