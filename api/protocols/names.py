"""The names under which tools keep things. A name is only ever hashed, but one that looks like an escape is refused."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request

MAX_NAME_BYTES = 1024


async def _name_in(request: Request) -> str:
    # From the path itself: the router's pattern would drop a final line break.
    name: str = request.scope["path"].split("/", 2)[2]
    if len(name.encode()) > MAX_NAME_BYTES:
        raise HTTPException(414, f"a name in a cache has at most {MAX_NAME_BYTES:,} bytes")
    parts = [part for part in name.split("/") if part]
    if {".", ".."} & set(parts) or "\\" in name or not name.isprintable() or "\ufffd" in name:
        raise HTTPException(400, "a name in a cache is printable UTF-8, without `\\` or a part that is `.` or `..`")
    return "/".join(parts)


# A base URL is often written with a final slash, so empty parts count for nothing.
Name = Annotated[str, Depends(_name_in)]
