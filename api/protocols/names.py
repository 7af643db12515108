"""Reads the name of a cache entry from a request's path, which is /NAMESPACE/NAME. A name may hold slashes.

A name is only ever hashed, never used as a file's path. One that looks like a path traversal is refused all the same.
"""

from starlette.exceptions import HTTPException

MAX_NAME_BYTES = 1024


def name_in(path: str) -> str:
    _, _namespace, name = path.split("/", 2)
    if len(name.encode()) > MAX_NAME_BYTES:
        raise HTTPException(414, f"a name in a cache has at most {MAX_NAME_BYTES:,} bytes")
    parts = name.split("/")
    # The server has already decoded the path, and has turned any bytes that are not UTF-8 into U+FFFD.
    if "." in parts or ".." in parts or "\\" in name or not name.isprintable() or "\ufffd" in name:
        raise HTTPException(400, "a name in a cache is printable UTF-8, without `\\` or a part that is `.` or `..`")
    # Empty parts are dropped, since a base URL is often written with a final slash.
    return "/".join(filter(None, parts))
