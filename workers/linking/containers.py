"""Packs device images into the vendors' containers: NVIDIA's fatbin, and AMD's offload bundle.

Neither is compressed, so farm.c can hand one image to the GPU's driver from where it lies inside its container.
"""

import ctypes
import functools
import struct
from collections.abc import Mapping
from dataclasses import dataclass

from workers.compiler.tools.errors import ToolError
from workers.spec.targets import TARGETS
from workers.spec.toolchain import tool_path

_FATBIN_HEADER_BYTES = 16
# An entry starts with its kind, its version, the size of its header and the size of its image.
_FATBIN_ENTRY = struct.Struct("<HHIQ")
_BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
# An entry of a bundle has the offset and the size of its image, and the length of the name that follows.
_BUNDLE_ENTRY = struct.Struct("<QQQ")
_PAGE = 4096


@dataclass(frozen=True)
class Extent:
    offset: int
    size: int


@dataclass(frozen=True)
class Container:
    # This is the name of the artifact that holds a copy of it.
    name: str
    data: bytes
    # The vendor's tools look for it in this section of an object file.
    section: str
    alignment: int
    # Each target's image lies here in `data`.
    extents: dict[str, Extent]


@functools.cache
def _nvfatbin() -> ctypes.CDLL:
    library = ctypes.CDLL(str(tool_path("nvfatbin")))
    library.nvFatbinGetErrorString.restype = ctypes.c_char_p
    return library


def fatbin(images: Mapping[str, bytes]) -> Container:
    """Pack cubins and PTX, which are given by target, with NVIDIA's nvFatbin library."""
    library, handle, size = _nvfatbin(), ctypes.c_void_p(), ctypes.c_size_t()

    def call(name: str, *arguments: object) -> None:
        if status := library[f"nvFatbin{name}"](*arguments):
            raise ToolError(f"nvFatbin{name} failed: {library.nvFatbinGetErrorString(status).decode()}")

    options = [b"-64", b"-cuda", b"-host=linux", b"-compress=false"]
    call("Create", ctypes.byref(handle), (ctypes.c_char_p * len(options))(*options), ctypes.c_size_t(len(options)))
    try:
        for target, image in images.items():
            # An entry must name what its image was assembled for, which for `sm_90` is sm_90a.
            architecture = TARGETS[target].processor.removeprefix("sm_").encode()
            if target.startswith("sm_"):
                call("AddCubin", handle, image, ctypes.c_size_t(len(image)), architecture, None)
            else:
                # PTX is a C string, so its size counts the zero that Python keeps after the bytes.
                call("AddPTX", handle, image, ctypes.c_size_t(len(image) + 1), architecture, None, b"")
        call("Size", handle, ctypes.byref(size))
        call("Get", handle, buffer := ctypes.create_string_buffer(size.value))
    finally:
        library.nvFatbinDestroy(ctypes.byref(handle))

    # nvFatbin does not say where it put each image, so this walks the entries, which are in the order of adding.
    data, extents, start = buffer.raw, {}, _FATBIN_HEADER_BYTES
    for target in images:
        _, _, header_bytes, image_bytes = _FATBIN_ENTRY.unpack_from(data, start)
        extents[target] = Extent(start + header_bytes, image_bytes)
        start += header_bytes + image_bytes
    return Container("fatbin", data, ".nv_fatbin", 16, extents)


def offload_bundle(images: Mapping[str, bytes], triple: str) -> Container:
    """Pack hsacos, which are given by target, as `clang-offload-bundler` does, with an empty host entry first."""
    entries = {f"host-{triple}-": b"", **{f"hipv4-amdgcn-amd-amdhsa--{name}": data for name, data in images.items()}}
    header, body, extents = _BUNDLE_MAGIC + struct.pack("<Q", len(entries)), b"", []
    start = _whole_pages(len(header) + sum(_BUNDLE_ENTRY.size + len(name) for name in entries))
    for name, image in entries.items():
        body = body.ljust(_whole_pages(len(body)), b"\0")
        extents.append(extent := Extent(start + len(body), len(image)))
        header += _BUNDLE_ENTRY.pack(extent.offset, extent.size, len(name)) + name.encode()
        body += image
    data = header.ljust(start, b"\0") + body
    return Container("bundle", data, ".hip_fatbin", _PAGE, dict(zip(images, extents[1:], strict=True)))


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE
