"""The vendors' containers for device code. Neither is compressed, so an image can be loaded where it lies."""

import ctypes
import functools
import struct
from collections.abc import Mapping
from dataclasses import dataclass

from workers.compiler.tools.errors import ToolError
from workers.spec.toolchain import tool_path

_FATBIN_HEADER_BYTES = 16
# An entry's kind and version, the size of its header, and the size of its image.
_FATBIN_ENTRY = struct.Struct("<HHIQ")
_BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_PAGE = 4096


@dataclass(frozen=True)
class Container:
    name: str
    data: bytes
    # Where the vendor's tools look for it.
    section: str
    alignment: int
    # The offset and size of each target's image.
    places: dict[str, tuple[int, int]]


@functools.cache
def _nvfatbin() -> ctypes.CDLL:
    library = ctypes.CDLL(str(tool_path("nvfatbin")))
    library.nvFatbinGetErrorString.restype = ctypes.c_char_p
    return library


def fatbin(images: Mapping[str, bytes]) -> Container:
    library, handle, size = _nvfatbin(), ctypes.c_void_p(), ctypes.c_size_t()

    def call(name: str, *arguments: object) -> None:
        if status := library[f"nvFatbin{name}"](*arguments):
            raise ToolError(f"nvFatbin{name} failed: {library.nvFatbinGetErrorString(status).decode()}")

    options = [b"-64", b"-cuda", b"-host=linux", b"-compress=false"]
    call("Create", ctypes.byref(handle), (ctypes.c_char_p * len(options))(*options), ctypes.c_size_t(len(options)))
    try:
        for target, image in images.items():
            kind, _, architecture = target.encode().partition(b"_")
            if kind == b"sm":
                call("AddCubin", handle, image, ctypes.c_size_t(len(image)), architecture, None)
            else:
                call("AddPTX", handle, image, ctypes.c_size_t(len(image) + 1), architecture, None, b"")
        call("Size", handle, ctypes.byref(size))
        call("Get", handle, buffer := ctypes.create_string_buffer(size.value))
    finally:
        library.nvFatbinDestroy(ctypes.byref(handle))

    data, places, start = buffer.raw, {}, _FATBIN_HEADER_BYTES
    for target in images:
        _, _, header_bytes, image_bytes = _FATBIN_ENTRY.unpack_from(data, start)
        places[target] = (start + header_bytes, image_bytes)
        start += header_bytes + image_bytes
    return Container("fatbin", data, ".nv_fatbin", 16, places)


def offload_bundle(images: Mapping[str, bytes], triple: str) -> Container:
    """As `clang-offload-bundler` lays one out, with the empty host entry that it wants first."""
    entries = {f"host-{triple}-": b"", **{f"hipv4-amdgcn-amd-amdhsa--{name}": data for name, data in images.items()}}
    header, body, places = _BUNDLE_MAGIC + struct.pack("<Q", len(entries)), b"", []
    start = _whole_pages(len(header) + sum(24 + len(name) for name in entries))
    for name, image in entries.items():
        body = body.ljust(_whole_pages(len(body)), b"\0")
        places.append((start + len(body), len(image)))
        header += struct.pack("<QQQ", *places[-1], len(name)) + name.encode()
        body += image
    data = header.ljust(start, b"\0") + body
    return Container("bundle", data, ".hip_fatbin", _PAGE, dict(zip(images, places[1:], strict=True)))


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE
