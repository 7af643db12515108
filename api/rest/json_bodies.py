"""Reads a route's JSON body within bounds, and checks a large one in a thread.

Left to itself, FastAPI parses and checks any body on the event loop, where it holds up every other request. A few bytes
of JSON also become a hundred in Python, so values are counted before any is built.
"""

import json
from collections.abc import Callable, Coroutine
from typing import Any

import anyio
from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from api.rest.problems import RETRY_AFTER

# That is 30 for each kernel of the largest job, which as a rule has about ten.
MAX_VALUES = 3_000_000
MAX_ITEMS = 100_000
# A body up to this size is checked more quickly than a thread is woken, and needs no room.
_SMALL_BYTES = 16 * 2**10
# A body up to this size never waits behind a larger one, and is never refused for want of room.
_MEDIUM_BYTES = 2**20
_MAX_BYTES_IN_MEMORY = 512 * 2**20
_SLICE_BYTES = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'",[]{}'))


class BodyRoom:
    """What the large bodies of all routes share."""

    def __init__(self) -> None:
        self.bytes = 0
        self.checking = anyio.CapacityLimiter(1)


class _CheckedRequest(Request):
    def __init__(self, request: Request, checked: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._checked = checked

    async def body(self) -> bytes:
        """FastAPI asks only whether there is one."""
        return b"{}"

    async def json(self) -> Any:
        """FastAPI's own check lets a model's instance pass."""
        return self._checked


class BoundedRoute(APIRoute):
    """It takes a `BodyRoom` from the application's state."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_checked(request: Request) -> Response:
            room: BodyRoom = request.app.state.body_room
            body, counted = bytearray(), 0
            try:
                async for piece in request.stream():
                    body += piece
                    if len(body) > _MEDIUM_BYTES:
                        room.bytes, counted = room.bytes + len(body) - counted, len(body)
                        if room.bytes > _MAX_BYTES_IN_MEMORY:
                            raise HTTPException(503, "the server is busy with other large requests", RETRY_AFTER)
                _check_type(request, body)
                if len(body) <= _SMALL_BYTES:
                    checked = self._check(body)
                else:
                    limiter = room.checking if counted else None
                    checked = await anyio.to_thread.run_sync(self._check, body, limiter=limiter)
                if isinstance(checked, Exception):
                    raise checked
                return await handle(_CheckedRequest(request, checked))
            except ClientDisconnect:
                raise HTTPException(400, "the body was cut short") from None
            finally:
                room.bytes -= counted

        return handle_checked if self.body_field else handle

    def _check(self, body: bytearray) -> Any:
        """Gives the body's model, or the error to raise: a traceback from here would keep all that was parsed."""
        assert self.body_field
        try:
            checked, errors = self.body_field.validate(_parse(body), loc=("body",))
        except HTTPException as refusal:
            return HTTPException(refusal.status_code, refusal.detail)
        if not errors:
            return checked
        first = errors[0]
        context = {"pattern": first.get("ctx", {}).get("pattern")}
        return RequestValidationError([{**first, "input": None, "ctx": context}])


def _check_type(request: Request, body: bytearray) -> None:
    if not body:
        raise HTTPException(422, "the body: Field required")
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not (kind == "application/json" or (kind.startswith("application/") and kind.endswith("+json"))):
        raise HTTPException(415, "send the body with Content-Type: application/json")


def _parse(body: bytearray) -> Any:
    """Empties `body`, so that a large one is not held in three forms at once."""
    if len(body) > MAX_VALUES and _count_values(body) > MAX_VALUES:
        raise HTTPException(422, f"the body has more than the limit of {MAX_VALUES:,} JSON values: split it")
    try:
        text = body.decode(errors="surrogatepass").removeprefix("\ufeff")
        body.clear()
        # A hook in Python also lets other threads run while a large body is parsed.
        return json.loads(text, object_hook=_bounded_mapping)
    except json.JSONDecodeError as error:
        raise HTTPException(400, f"the body is not JSON: {error.msg} at character {error.pos}") from None
    except (RecursionError, ValueError):
        raise HTTPException(400, "the body is not UTF-8, is nested too deeply or has too long a number") from None


def _bounded_mapping(mapping: dict[str, Any]) -> dict[str, Any]:
    if len(mapping) > MAX_ITEMS:
        raise HTTPException(422, f"a mapping in the body has more than the limit of {MAX_ITEMS:,} keys")
    return mapping


def _count_values(body: bytearray) -> int:
    """Counts the commas, opening brackets and opening braces outside strings. It stops once there are too many."""
    count, is_in_string, carried = 0, False, b""
    for start in range(0, len(body), _SLICE_BYTES):
        text = (carried + body[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" if text.endswith(b"\\") else b""
        parts = text.translate(None, _NOT_STRUCTURE).split(b'"')
        outside = b"".join(parts[is_in_string::2])
        is_in_string ^= len(parts) % 2 == 0
        if (count := count + sum(map(outside.count, (b",", b"[", b"{")))) > MAX_VALUES:
            break
    return count
