"""Reads the name of a cache entry from a request's path, which is /NAMESPACE/NAME. A name may hold slashes.

A name is only ever hashed, never used as a file's path. One that looks like a path traversal is refused all the same.
"""

from typing import Annotated

from fastapi import Depends, HTTPException, Request

MAX_NAME_BYTES = 1024


async def _name_in(request: Request) -> str:
    # The name is taken from the path itself, since the router's pattern would drop a final line break.
    path: str = request.scope["path"]
    _, _namespace, name = path.split("/", 2)
    if len(name.encode()) > MAX_NAME_BYTES:
        raise HTTPException(414, f"a name in a cache has at most {MAX_NAME_BYTES:,} bytes")
    # Empty parts are dropped, since a base URL is often written with a final slash.
    parts = [part for part in name.split("/") if part]
    # The server has already decoded the path, and has turned any bytes that are not UTF-8 into U+FFFD.
    if {".", ".."} & set(parts) or "\\" in name or not name.isprintable() or "\ufffd" in name:
        raise HTTPException(400, "a name in a cache is printable UTF-8, without `\\` or a part that is `.` or `..`")
    return "/".join(parts)


# A route takes the name as a parameter of this type.
Name = Annotated[str, Depends(_name_in)]
