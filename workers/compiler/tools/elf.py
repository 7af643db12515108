"""Reads the little that the compiler needs of the 64-bit ELF files that its tools write."""

from elftools.construct import ConstructError
from elftools.elf.structs import ELFStructs

from workers.compiler.tools.errors import ToolError

# `ELFFile` would build these parsers again for each file, which costs more than linking it.
_STRUCTS = ELFStructs(little_endian=True, elfclass=64)
_STRUCTS.create_basic_structs()
_STRUCTS.create_advanced_structs()


def check_whole(data: bytes, tool: str) -> None:
    """Raise `ToolError` if an ELF file is truncated, since a tool can report success after writing half of one.

    One of the two header tables ends the file, so it is enough that both lie inside it.
    """
    problem = ToolError(f"{tool} wrote {len(data)} bytes that are not a whole ELF file")
    try:
        header = _STRUCTS.Elf_Ehdr.parse(data)
    except ConstructError:
        raise problem from None
    ends = (header[f"e_{table}off"] + header[f"e_{table}num"] * header[f"e_{table}entsize"] for table in ("sh", "ph"))
    if not data.startswith(b"\x7fELF") or not header.e_shnum or max(ends) > len(data):
        raise problem


def first_note(data: bytes) -> bytes:
    """Return the contents of the first ELF note. In AMD's code objects, that is the kernels' metadata."""
    header = _STRUCTS.Elf_Ehdr.parse(data)
    starts = (header.e_shoff + number * header.e_shentsize for number in range(header.e_shnum))
    sections = (_STRUCTS.Elf_Shdr.parse(data[start:]) for start in starts)
    notes = data[next(section.sh_offset for section in sections if section.sh_type == "SHT_NOTE") :]
    note = _STRUCTS.Elf_Nhdr.parse(notes)
    # The contents follow the note's name, which is padded to a multiple of 4 bytes.
    name_bytes = -(-note.n_namesz // 4) * 4
    start = _STRUCTS.Elf_Nhdr.sizeof() + name_bytes
    return notes[start : start + note.n_descsz]
