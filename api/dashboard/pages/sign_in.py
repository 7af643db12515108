"""/sign-in, which exchanges a token for a session cookie, and /sign-out, which ends the session."""

import re

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool

from api.dashboard.rendering import render
from api.dashboard.visitors import COOKIE, CurrentVisitor, own_url, read_form, text_of
from cache.index.database import Database
from farm.serving.sessions import SESSION_SECONDS, end_session, start_session
from farm.serving.tokens import Keyring


def router(database: Database, keyring: Keyring) -> APIRouter:
    routes = APIRouter()

    @routes.get("/sign-in")
    def form(request: Request, next: str = "/") -> Response:
        if not keyring.is_locked:
            return RedirectResponse(_local_path(next), 303)
        return render(request, "sign_in.html", next=_local_path(next), error=None)

    @routes.post("/sign-in")
    async def sign_in(request: Request) -> Response:
        form = await read_form(request, None)
        token, next = text_of(form, "token").strip().encode(), _local_path(text_of(form, "next"))
        await run_in_threadpool(keyring.refresh)
        if not keyring.caller(token):
            return render(request, "sign_in.html", status=401, next=next, error="the token is unknown or revoked")
        response = RedirectResponse(next, 303)
        response.set_cookie(
            COOKIE,
            await run_in_threadpool(start_session, database, token, request.cookies.get(COOKIE, "")),
            max_age=SESSION_SECONDS,
            httponly=True,
            # With Strict, a link to a job from a CI log would arrive signed out.
            samesite="lax",
            secure=own_url(request).startswith("https"),
        )
        return response

    @routes.post("/sign-out")
    async def sign_out(request: Request, visitor: CurrentVisitor) -> Response:
        # Any form token is accepted here: a tab from before the last sign-in has an old one, and must still be able to
        # sign out. The checks of the request's origin keep other sites from doing so.
        if not text_of(await read_form(request, None), "form_token"):
            raise HTTPException(403, "the form is from another site")
        await run_in_threadpool(end_session, database, visitor.session or "")
        response = RedirectResponse("/sign-in", 303)
        response.delete_cookie(COOKIE)
        return response

    return routes


def _local_path(wanted: str) -> str:
    """Return the path if it stays on this server, or else /. A browser reads // and /\\ as the start of a host."""
    return wanted if re.fullmatch(r"/(?![/\\])[!-~]*", wanted) else "/"
