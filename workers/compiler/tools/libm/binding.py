"""Points the compiler's native libraries at `libm.functions`, so that equal keys give equal bytes on any machine.

MLIR, LLVM and nvJitLink fold `exp(0.3)` by calling the C library's `exp`, whose last digit differs between machines.
They have no switch for that, and they find constants at every stage, also inside libdevice and OCML. But each calls
libm through its global offset table, so this writes the address of the farm's own function into that slot.

That affects only the library that is named, and not others that it loads. It reads the tables that glibc's loader
leaves in memory, and needs a 64-bit library with a GNU hash table.
"""

import ctypes
import functools
import itertools
import mmap
import struct
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from workers.compiler.tools.libm.functions import FUNCTIONS, evaluate

# These are tags of the dynamic section, from <elf.h>.
_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_JMPREL = 2, 5, 6, 7, 8, 23
_DT_GNU_HASH, _DT_RELACOUNT = 0x6FFFFEF5, 0x6FFFFFF9
# In a 64-bit ELF file, a symbol and a relocation each take 24 bytes, or six 32-bit words. A symbol starts with the
# offset of its name. A relocation starts with the offset of its slot, and has its symbol's number in word 3.
_ENTRY_BYTES, _ENTRY_WORDS, _SYMBOL_WORD = 24, 6, 3
_ALL_EXCEPTIONS = -1
# This maps a symbol, such as `expf`, to its function and its C type. An f32 result is rounded from the double.
_SIGNATURES = {
    f"{name}{suffix}".encode(): (name, type_)
    for name in (*FUNCTIONS, "sincos")
    for suffix, type_ in (("", ctypes.c_double), ("f", ctypes.c_float))
}
_process = ctypes.CDLL(None, use_errno=True)


class _LinkMap(ctypes.Structure):
    """What a handle from `dlopen` points at: `struct link_map` in <link.h>."""

    _fields_ = (("base", ctypes.c_size_t), ("name", ctypes.c_char_p), ("dynamic", ctypes.c_size_t))


def replace_libm(library: Path) -> None:
    """Load a shared library, and redirect its calls of libm to `libm.functions`.

    This lasts for the life of the process, so it is only for a process that compiles and computes nothing else.
    """
    _redirect(library, _SIGNATURES, _callback)


def redirect(library: Path, replacements: Mapping[bytes, Any]) -> set[bytes]:
    """Point some of a library's imports at these C functions, which the caller keeps alive. Return those it has."""
    return _redirect(library, replacements, replacements.__getitem__)


def _redirect(library: Path, names: Container[bytes], function_for: Callable[[bytes], Any]) -> set[bytes]:
    slots = list(_slots(_LinkMap.from_address(ctypes.CDLL(str(library))._handle), names))
    for name, slot in slots:
        # RELRO may have made the page read-only. It is left writable on purpose: without full RELRO it may also hold
        # data or lazily bound slots, which are written later.
        page, access = ctypes.c_size_t(slot - slot % mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE
        if _process.mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), access):
            raise OSError(ctypes.get_errno(), f"cannot replace the imports of {library}")
        ctypes.c_void_p.from_address(slot).value = ctypes.cast(function_for(name), ctypes.c_void_p).value
    return {name for name, _ in slots}


@functools.cache
def _callback(symbol: bytes) -> "ctypes._CFunctionType":
    """Return a C function pointer that stands in for a libm symbol. The cache keeps it alive."""
    name, type_ = _SIGNATURES[symbol]

    # A C compiler merges calls of `sin` and `cos` on the same argument into one of `sincos`.
    def sincos(x: float, sine: "ctypes._Pointer[Any]", cosine: "ctypes._Pointer[Any]") -> None:
        sine[0], cosine[0] = _evaluate_and_clear_exceptions("sin", x), _evaluate_and_clear_exceptions("cos", x)

    if name == "sincos":
        return ctypes.CFUNCTYPE(None, type_, *[ctypes.POINTER(type_)] * 2, use_errno=True)(sincos)
    parameters = [type_] * (2 if name in ("atan2", "pow") else 1)
    return ctypes.CFUNCTYPE(type_, *parameters, use_errno=True)(functools.partial(_evaluate_and_clear_exceptions, name))


def _evaluate_and_clear_exceptions(name: str, *arguments: float) -> float:
    """Evaluate a function without leaving a floating-point exception raised.

    LLVM folds a call only if it raised none and left `errno` alone. The callbacks' `use_errno` restores `errno`.
    """
    result = evaluate(name, *arguments)
    _process.feclearexcept(_ALL_EXCEPTIONS)
    return result


def _slots(link_map: _LinkMap, wanted_names: Container[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield the name and the address of each slot in the global offset table that holds one of these imports."""
    # The dynamic section is a list of tags and values, which ends at the tag 0. glibc has made its addresses absolute.
    tags, entry = {}, link_map.dynamic
    while (pair := struct.unpack("qQ", ctypes.string_at(entry, 16)))[0]:
        tags[pair[0]], entry = pair[1], entry + 16

    # The second word of a GNU hash table is `symoffset`, the number of the first symbol that it hashes. Imports are
    # not hashed, so they all come before that.
    import_count = _words(tags[_DT_GNU_HASH], 8)[1]
    name_offsets = _words(tags[_DT_SYMTAB], import_count * _ENTRY_BYTES)[::_ENTRY_WORDS]
    names = [ctypes.string_at(tags[_DT_STRTAB] + offset) for offset in name_offsets]
    wanted = {number: name for number, name in enumerate(names) if name in wanted_names}
    # Nearly all relocations are relative ones, which come first and name no symbol, so they are skipped.
    skipped = tags.get(_DT_RELACOUNT, 0) * _ENTRY_BYTES
    tables = [(tags[_DT_RELA] + skipped, tags[_DT_RELASZ] - skipped), (tags[_DT_JMPREL], tags[_DT_PLTRELSZ])]
    for address, size in tables:
        symbols = _words(address, size)[_SYMBOL_WORD::_ENTRY_WORDS]
        # A table can be long, and this scans it without a loop in Python.
        is_wanted = map(wanted.__contains__, symbols)
        for relocation in itertools.compress(itertools.count(), is_wanted):
            offset = ctypes.c_size_t.from_address(address + relocation * _ENTRY_BYTES).value
            yield wanted[symbols[relocation]], link_map.base + offset


def _words(address: int, size: int) -> memoryview:
    """View `size` bytes of memory as 32-bit words."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B").cast("I")
