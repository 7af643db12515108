"""Reads the names in MLIR bytecode without MLIR, which a user's process must not load.

Bytecode is a header and then sections, each with an id and a length: https://mlir.llvm.org/docs/BytecodeFormat/
"""

from workers.compiler.frontend.parse.formats import BYTECODE_MAGIC

_STRINGS, _RESOURCE_OFFSETS = 0, 6
_IS_ALIGNED = 0x80


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        self.at = 0

    @property
    def has_more(self) -> bool:
        return self.at < len(self._data)

    def take(self, size: int) -> memoryview:
        self.at += size
        if self.at > len(self._data):
            raise IndexError
        return self._data[self.at - size : self.at]

    def number(self) -> int:
        """Read an integer, whose first byte has a trailing zero bit for each byte that follows."""
        if not (first := self._data[self.at]):
            return int.from_bytes(self.take(9)[1:], "little")
        size = (first & -first).bit_length()
        return int.from_bytes(self.take(size), "little") >> size


def names_in_bytecode(source: bytes) -> tuple[list[str], list[str]]:
    """Return all the strings in bytecode, and the names of the resources that it uses and does not define.

    The bytecode may be inside a jax.export file. Damaged bytecode gives nothing, and is left for the parser to report.
    """
    try:
        sections = _sections(source, source.index(BYTECODE_MAGIC))
        strings = _strings(sections[_STRINGS])
        offsets = sections.get(_RESOURCE_OFFSETS)
        return strings, [strings[number] for number in _empty_resources(offsets)] if offsets else []
    except (IndexError, ValueError):
        return [], []


def _sections(source: bytes, start: int) -> dict[int, _Reader]:
    """Return the sections up to that of the strings, which MLIR writes after those of the resources."""
    reader = _Reader(memoryview(source)[start:])
    reader.take(len(BYTECODE_MAGIC))
    reader.number()
    # The version is followed by the name of the program that wrote it.
    reader.at = source.index(b"\0", start + reader.at) + 1 - start
    sections: dict[int, _Reader] = {}
    while _STRINGS not in sections:
        id_, size = reader.take(1)[0], reader.number()
        if id_ & _IS_ALIGNED:
            alignment = reader.number() or 1
            reader.take(-reader.at % alignment)
        sections[id_ & ~_IS_ALIGNED] = _Reader(reader.take(size))
    return sections


def _strings(section: _Reader) -> list[str]:
    # The sizes are listed last first, and each counts a final NUL.
    sizes = [section.number() for _ in range(section.number())]
    return [bytes(section.take(size)[:-1]).decode(errors="replace") for size in reversed(sizes)]


def _empty_resources(section: _Reader) -> list[int]:
    """Return the numbers of the strings that name resources without bytes."""
    empty = []
    # The count of external groups is not needed, since they have the same layout as the dialects' groups.
    section.number()
    while section.has_more:
        _group, count = section.number(), section.number()
        for _ in range(count):
            name, size, _kind = section.number(), section.number(), section.take(1)
            if not size:
                empty.append(name)
    return empty
