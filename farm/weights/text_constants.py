"""Takes the large constants out of MLIR text of any size, without MLIR and in bounded memory. Lines keep their numbers.

    %0 = stablehlo.constant dense<"0x…"> : tensor<64x64xf32>       dense_resource<farm.extracted.0> : tensor<64x64xf32>
    %1 = stablehlo.constant dense_resource<w> : tensor<64x64xf32>  dense_resource<farm.extracted.1> : tensor<64x64xf32>
    {-# dialect_resources: {builtin: {w: "0x04000000…"}} #-}       w: "0x04000000"

A first pass leaves out the digits of every long hexadecimal string. A second looks at the small text that remains, and
puts back any string that the parser might not take for a weight, so that the key is the same as without this step.
"""

import binascii
import functools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from farm.errors import UsageError
from farm.spec.kernels import MAX_SOURCE_BYTES, check_source_size
from farm.weights.source_names import RESOURCE_NAME, STRING, unquoted
from farm.weights.tensors import RangeReader, Tensor
from workers.compiler.ir.elements import ELEMENTS
from workers.spec.weights import CONSTANT_OPS, ELEMENT_BYTES, EXTRACTED_PREFIX, KERNEL_OPS, MIN_WEIGHT_BYTES

_OPENING = b'"0x'
# A resource starts with four bytes that give its alignment.
_ALIGNMENT_DIGITS = 8
_TOKEN = re.compile(
    rb"""
    (?P<quote>")? (?<![\w.]) (?:%(ops)b)
        (?(quote) "\s*\(\s*\)\s* <?\{ (?:[^{}]*?,)? \s*value\s*= | \s*(?:\{[^{}]*\})? ) \s*
        (?P<value> dense\s*<\s*"0x(?P<digits>)"\s*> | dense_resource\s*<\s*(?P<resource>%(name)b)\s*> )
        \s*:\s* (?P<type> tensor< (?P<sizes>(?:\d{1,18}x)+) (?P<element>\w+(?:<\w+>)?) > )
        (?(quote) [^{}]*\}>? \s*(?:\{[^{}]*\})? \s*:\s*\(\s*\)\s*->\s* (?P=type) )
    | dense_resource\s*<\s* (?P<other_use>%(name)b)
    | (?<![\w$.]) (?P<defined>%(name)b) \s*:\s* "0x(?P<definition>)"
    | (?<![\#!%%@\w$.]) (?P<op> [a-z_]\w*+\.[\w.]++ | "[a-z_]\w*+\.[\w.]++"(?=\s*\() )
    | (?P<brace>[{}]) | //.* | %(string)b
    """
    % {b"ops": "|".join(map(re.escape, CONSTANT_OPS)).encode(), b"name": RESOURCE_NAME, b"string": STRING},
    re.VERBOSE,
)


@dataclass(frozen=True)
class _Digits:
    """The digits of a string that was left out, by their place in the source."""

    offset: int
    count: int


@dataclass
class _Uses:
    """What the text without digits says of its constants."""

    # Each of these is a match of a constant op outside any kernel.
    constants: list[re.Match[bytes]] = field(default_factory=list)
    # This maps each resource's name to where its digits were.
    definitions: dict[str, int] = field(default_factory=dict)
    # These resources are used by something else too, so they must stay.
    pinned: set[str] = field(default_factory=set)


def extract_from_text(read: RangeReader, size: int, label: str) -> tuple[bytes, dict[str, Tensor]]:
    """Return the code that remains, and the constants by the names that it has for them."""
    code, left_out = _without_digits(read(0, size), label)
    if not left_out:
        return code, {}
    uses, constants = _uses_in(code), dict[str, Tensor]()
    # Each edit replaces a span of the code. An empty span gets digits back.
    edits: dict[tuple[int, int], bytes | _Digits] = {(at, at): digits for at, digits in left_out.items()}

    def digits_of(use: re.Match[bytes]) -> _Digits | None:
        if not use["resource"]:
            return left_out.get(use.start("digits"))
        name = unquoted(use["resource"])
        digits = None if name in uses.pinned else left_out.get(uses.definitions.get(name, -1))
        return digits and _Digits(digits.offset + _ALIGNMENT_DIGITS, digits.count - _ALIGNMENT_DIGITS)

    for use in uses.constants:
        if use["resource"] and not _tensor(use, digits_of(use), read, label):
            uses.pinned.add(unquoted(use["resource"]))
    line, counted_to = 1, 0
    for use in uses.constants:
        line, counted_to = line + code.count(b"\n", counted_to, use.start()), use.start()
        if not (tensor := _tensor(use, digits_of(use), read, f"the constant at {label}:{line}")):
            continue
        if use["resource"]:
            at = uses.definitions[unquoted(use["resource"])]
            edits[at, at] = _Digits(left_out[at].offset, _ALIGNMENT_DIGITS)
        elif element := _repeated_element(tensor):
            # MLIR reads one element as a splat, which is what it would make of the whole string.
            edits[use.span("digits")] = binascii.hexlify(element)
            continue
        else:
            del edits[use.span("digits")]
        constants[name := f"{EXTRACTED_PREFIX}{len(constants)}"] = tensor
        edits[use.span("value")] = f"dense_resource<{name}>".encode() + b"\n" * use["value"].count(b"\n")
    check_source_size(len(code) + sum(each.count for each in edits.values() if isinstance(each, _Digits)), label)
    return b"".join(_edited(code, edits, read)), constants


def _without_digits(pieces: Iterable[bytes], label: str) -> tuple[bytes, dict[int, _Digits]]:
    """Return the text with its long hexadecimal strings emptied, and their digits by their positions in that text."""
    code, left_out = bytearray(), dict[int, _Digits]()
    # `start` is where the digits of the open string begin, and `dropped` counts those of them that have left `code`.
    searched_to, start, dropped, dropped_before = 0, None, 0, 0
    for piece in pieces:
        code += piece
        while start is not None or (found := code.find(_OPENING, searched_to)) >= 0:
            start = found + len(_OPENING) if start is None else start
            is_closed = (end := code.find(b'"', start)) >= 0
            end = end if is_closed else len(code)
            if (count := dropped + end - start) >= 2 * MIN_WEIGHT_BYTES:
                del code[start:end]
                left_out[start], dropped, end = _Digits(dropped_before + start, count), count, start
            if not is_closed:
                break
            searched_to, start, dropped, dropped_before = end, None, 0, dropped_before + dropped
        # The opening may straddle two pieces.
        searched_to = max(searched_to, len(code) - len(_OPENING))
        check_source_size(len(code), label)
    if len(code) + dropped + dropped_before > MAX_SOURCE_BYTES and dropped:
        raise UsageError(f"{label} is cut short, inside a constant")
    return bytes(code), left_out


def _uses_in(code: bytes) -> _Uses:
    uses = _Uses()
    # For each open brace, this says whether it is inside a kernel, and whether the last op before it was a kernel's.
    outer: list[tuple[bool, bool]] = []
    is_in_kernel = follows_kernel_op = False
    for token in _TOKEN.finditer(code):
        if token["value"] and not is_in_kernel:
            uses.constants.append(token)
        elif name := token["resource"] or token["other_use"]:
            uses.pinned.add(unquoted(name))
        elif token["defined"]:
            uses.definitions[unquoted(token["defined"])] = token.start("definition")
        elif token["op"]:
            follows_kernel_op = token["op"].decode().lstrip('"').startswith(KERNEL_OPS)
        elif token["brace"] == b"{":
            outer.append((is_in_kernel, follows_kernel_op))
            is_in_kernel = is_in_kernel or follows_kernel_op
        elif token["brace"] and outer:
            is_in_kernel, follows_kernel_op = outer.pop()
    return uses


def _tensor(use: re.Match[bytes], digits: _Digits | None, read: RangeReader, label: str) -> Tensor | None:
    """Describe a constant if it is large, and its digits are those of a whole tensor of a supported type."""
    element, shape = ELEMENTS.get(use["element"].decode()), tuple(map(int, use["sizes"].split(b"x")[:-1]))
    if not digits or not element or element.name == "index":
        return None
    if (size := math.prod(shape) * element.bytes) < MIN_WEIGHT_BYTES or digits.count != 2 * size:
        return None
    return Tensor(label, element.dtype, shape, size, functools.partial(_decoded, read, digits, label))


def _decoded(read: RangeReader, digits: _Digits, label: str) -> Iterator[bytes]:
    try:
        yield from map(binascii.unhexlify, read(digits.offset, digits.count))
    except binascii.Error:
        raise UsageError(f"{label} holds something other than hexadecimal digits") from None


def _repeated_element(tensor: Tensor) -> bytes:
    """Return the bytes of one element if all are equal, and else nothing."""
    element, size = b"", ELEMENT_BYTES[tensor.dtype]
    for piece in tensor.pieces():
        element = element or piece[:size]
        if piece != element * (len(piece) // size):
            return b""
    return element


def _edited(code: bytes, edits: dict[tuple[int, int], bytes | _Digits], read: RangeReader) -> Iterator[bytes]:
    copied_to = 0
    for start, end in sorted(edits):
        yield code[copied_to:start]
        edit, copied_to = edits[start, end], end
        yield from read(edit.offset, edit.count) if isinstance(edit, _Digits) else [edit]
    yield code[copied_to:]
