"""A route class that reads a JSON body within limits, and validates a large one in a thread.

FastAPI would parse and validate any body on the event loop, where a large one holds up every other request. A few bytes
of JSON can also become a hundred in Python, so a body's values are counted before any is built.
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

# This allows 30 values for each kernel of the largest job, and a kernel usually has about ten.
MAX_VALUES = 3_000_000
# This bounds the keys of any one mapping.
MAX_ITEMS = 100_000
# A body up to this size is validated on the event loop, which is quicker than waking a thread.
_SMALL_BYTES = 16 * 2**10
# A body up to this size does not count against the budget, and never waits behind a larger one.
_MEDIUM_BYTES = 2**20
_MAX_BYTES_IN_MEMORY = 512 * 2**20
_SLICE_BYTES = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'",[]{}'))


class BodyBudget:
    """The memory and the one validating thread that the large bodies of all routes share."""

    def __init__(self) -> None:
        self.bytes = 0
        self.validating = anyio.CapacityLimiter(1)


class _ValidatedRequest(Request):
    """A request that hands FastAPI a model in place of the JSON that it would have parsed."""

    def __init__(self, request: Request, validated: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._validated = validated

    async def body(self) -> bytes:
        """Return a placeholder, since FastAPI only asks whether there is a body."""
        return b"{}"

    async def json(self) -> Any:
        """Return the model, which FastAPI's own validation lets through as it is."""
        return self._validated


class BoundedRoute(APIRoute):
    """Validates a route's body before FastAPI sees it. The application's state must have a `body_budget`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def validate_and_handle(request: Request) -> Response:
            budget: BodyBudget = request.app.state.body_budget
            body, charged = bytearray(), 0
            try:
                async for piece in request.stream():
                    body += piece
                    if len(body) > _MEDIUM_BYTES:
                        budget.bytes += len(body) - charged
                        charged = len(body)
                        if budget.bytes > _MAX_BYTES_IN_MEMORY:
                            raise HTTPException(503, "the server is busy with other large requests", RETRY_AFTER)
                _check_content_type(request, body)
                if len(body) <= _SMALL_BYTES:
                    validated = self._validate(body)
                else:
                    limiter = budget.validating if charged else None
                    validated = await anyio.to_thread.run_sync(self._validate, body, limiter=limiter)
                if isinstance(validated, Exception):
                    raise validated
                return await handle(_ValidatedRequest(request, validated))
            except ClientDisconnect:
                raise HTTPException(400, "the body was cut short") from None
            finally:
                budget.bytes -= charged

        return validate_and_handle if self.body_field else handle

    def _validate(self, body: bytearray) -> Any:
        """Return the body's model, or the error to raise. A traceback from here would keep all that was parsed."""
        assert self.body_field
        try:
            validated, errors = self.body_field.validate(_parse(body), loc=("body",))
        except HTTPException as refusal:
            return HTTPException(refusal.status_code, refusal.detail)
        if not errors:
            return validated
        # Only the first error is reported, and without its input, which may be the whole body. `problems` needs the
        # pattern.
        first = errors[0]
        context = {"pattern": first.get("ctx", {}).get("pattern")}
        return RequestValidationError([{**first, "input": None, "ctx": context}])


def _check_content_type(request: Request, body: bytearray) -> None:
    if not body:
        raise HTTPException(422, "the body: Field required")
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not (kind == "application/json" or (kind.startswith("application/") and kind.endswith("+json"))):
        raise HTTPException(415, "send the body with Content-Type: application/json")


def _parse(body: bytearray) -> Any:
    """Parse a body, and empty it on the way, so that a large one is not held in three forms at once."""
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
    """Estimate a body's values by its commas, opening brackets and opening braces outside strings, up to the limit."""
    count, is_in_string, carried = 0, False, b""
    for start in range(0, len(body), _SLICE_BYTES):
        # Escapes are removed first, so that each quote that remains opens or closes a string. A slice may end in the
        # middle of an escape, whose backslash is then carried over.
        text = (carried + body[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" if text.endswith(b"\\") else b""
        parts = text.translate(None, _NOT_STRUCTURE).split(b'"')
        # The parts lie alternately outside and inside strings, and an odd number of quotes ends on the other side.
        outside = b"".join(parts[1::2] if is_in_string else parts[::2])
        quotes = len(parts) - 1
        is_in_string ^= quotes % 2 == 1
        if (count := count + sum(map(outside.count, (b",", b"[", b"{")))) > MAX_VALUES:
            break
    return count
