"""Reads the flatbuffer that `jax.export.Exported.serialize()` writes, without importing JAX.

Out come the module's bytecode, its calling convention and its number of devices.
"""

import struct
from dataclasses import dataclass
from typing import Any

from workers.compiler.frontend.parse.formats import is_bytecode
from workers.compiler.frontend.parse.jax_convention import Convention
from workers.compiler.ir.diagnostics import Diagnostic

# These are field numbers in the table `Exported` of JAX's schema. Newer files have `_ARGUMENT_INDICES` in place of
# `_ARGUMENTS`; only the length of either is read.
_ARGUMENTS, _PLATFORMS, _MODULE, _CONVENTION_VERSION, _KEPT, _DEVICES, _ARGUMENT_INDICES = 3, 9, 13, 14, 15, 18, 22
_CONVENTION_VERSIONS = (9, 10)
_OFFSET_BYTES = 4
_EXPORT_AGAIN = "Write the whole of `Exported.serialize()` to the file again, in binary mode."


@dataclass(frozen=True)
class JaxExport:
    module: bytes
    convention: Convention
    devices: int


def read_export(source: bytes) -> JaxExport:
    # flatbuffers imports NumPy, which is slow to load and which no other kind of source needs.
    from flatbuffers import number_types
    from flatbuffers.table import Table

    try:
        table = Table(source, struct.unpack_from("<I", source)[0])
        argument_count = max(len(_vector(table, field, _OFFSET_BYTES)) for field in (_ARGUMENTS, _ARGUMENT_INDICES))
        # These are the positions of the Python function's arguments that `main` still takes, as 16-bit numbers.
        kept = [table.Get(number_types.Uint16Flags, at) for at in _vector(table, _KEPT, 2)]
        platforms = tuple(table.String(at).decode("ascii") for at in _vector(table, _PLATFORMS, _OFFSET_BYTES))
        span = _vector(table, _MODULE, 1)
        # The second argument of `GetSlot` is the value of a field that is absent.
        version = table.GetSlot(_slot(_CONVENTION_VERSION), 0, number_types.Uint16Flags)
        devices = table.GetSlot(_slot(_DEVICES), 1, number_types.Uint32Flags)
    except (struct.error, TypeError, ValueError):
        raise _damaged("it is cut short, or points outside itself") from None
    if not is_bytecode(module := source[span.start : span.stop]):
        raise _damaged("it holds no module")
    if kept != sorted(set(kept)) or max(kept, default=-1) >= argument_count:
        raise _damaged("it keeps arguments that the function does not have")
    if not platforms or not all(map(str.isidentifier, platforms)):
        raise _damaged("its platforms cannot be read")
    if version not in _CONVENTION_VERSIONS:
        hint = f"Export it with `jax_export_calling_convention_version` set to {_CONVENTION_VERSIONS[-1]}."
        raise Diagnostic(f"the jax.export file has calling convention {version}, which is not supported", hint)
    kept_positions = set(kept)
    is_kept = tuple(position in kept_positions for position in range(argument_count))
    return JaxExport(module, Convention(platforms, is_kept), devices)


def _slot(field: int) -> int:
    """The offset of a field's entry in a flatbuffer's vtable, which has a 4-byte header and 2 bytes for each field."""
    return 4 + 2 * field


def _vector(table: Any, field: int, item_bytes: int) -> range:
    """The byte offset of each item of a vector field. flatbuffers trusts a vector's length, so it is checked here."""
    if not (offset := table.Offset(_slot(field))):
        return range(0)
    start = table.Vector(offset)
    if (end := start + table.VectorLen(offset) * item_bytes) > len(table.Bytes):
        raise ValueError
    return range(start, end, item_bytes)


def _damaged(how: str) -> Diagnostic:
    return Diagnostic(f"the source is not MLIR, and as a jax.export file it is damaged: {how}", _EXPORT_AGAIN)
