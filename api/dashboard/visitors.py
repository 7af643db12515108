"""Who is looking at a page, and whether a form came from one of ours."""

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
    pass


@dataclass(frozen=True)
class Visitor:
    caller: Caller
    # The secret in its cookie, if that is how it is known.
    session: str | None = None
    started: float = field(default_factory=time.perf_counter)

    @property
    def form_token(self) -> str:
        """Another site can make a browser send the cookie, but cannot read this from a page."""
        return hmac.new(self.session.encode(), b"form", "sha256").hexdigest() if self.session else ""

    def require(self, scope: str) -> None:
        if not self.caller.may(scope):
            raise HTTPException(403, f"the token '{self.caller.name}' lacks the scope '{scope}'")


async def _admit(request: Request) -> Visitor:
    if error := request.scope.get("unread_tokens"):
        raise error
    caller, session = request.scope["caller"], None
    if not caller and (session := request.cookies.get(COOKIE)):
        caller = await run_in_threadpool(find_session, request.app.state.database, session)
    if not caller:
        raise NotSignedIn
    request.scope["visitor"] = visitor = Visitor(caller, session)
    return visitor


CurrentVisitor = Annotated[Visitor, Depends(_admit)]


async def read_form(request: Request, visitor: Visitor | None) -> FormData:
    """Not as a route's parameter, which would be read before anybody is admitted. The gate has checked `Origin`."""
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(403, "this server does not answer another site's pages")
    form = await request.form(max_files=MAX_FILES, max_part_size=MAX_SOURCE_BYTES)
    if (
        visitor
        and visitor.session
        and not hmac.compare_digest(text_of(form, "form_token").encode(), visitor.form_token.encode())
    ):
        await form.close()
        raise HTTPException(403, "the form is from another site or an earlier sign-in: load the page again")
    return form


def text_of(form: FormData, name: str) -> str:
    return value if isinstance(value := form.get(name), str) else ""


def own_url(request: Request) -> str:
    """As the browser knows it. A proxy may have taken the TLS off."""
    told = (request.headers.get(name, "") for name in ("x-forwarded-proto", "origin", "referer"))
    return f"{'https' if next(filter(None, told), '').startswith('https') else 'http'}://{request.url.netloc}"
