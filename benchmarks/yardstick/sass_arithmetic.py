"""Models of the SASS instructions that compute addresses, counters and predicates on sm_80 and sm_90.

NVIDIA does not document these. The tests hold them to the addresses that small kernels are known to compute.
"""

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.yardstick.warps import (
    UNKNOWN,
    WORD,
    Lanes,
    Reader,
    Warp,
    computed,
    constant,
    register,
    selected,
    signed,
    unknown,
)

WARP_SIZE = 32
ZERO, ONE = constant(0, WARP_SIZE), constant(1, WARP_SIZE)
_LOGIC = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
_COMPARISONS = ("LT", "LE", "GT", "GE", "EQ", "NE")


def source(operand: str, word: int = 0) -> Reader:
    """Read an operand, or a later word of one that is wider than 32 bits."""
    if re.fullmatch(r"-?0x[0-9a-f]+", operand):
        return constant(int(operand, 16) >> 32 * word, WARP_SIZE)
    if operand[0] == "-" and word:
        return computed(lambda low, high: ~high + (low == 0), source(operand[1:]), source(operand[1:], word))
    if operand[0] in "!~-":
        change = {"!": lambda x: x ^ 1, "~": operator.invert, "-": operator.neg}[operand[0]]
        return computed(change, source(operand[1:], word))
    if operand in ("RZ", "URZ", "SRZ", "PT", "UPT"):
        return ONE if operand.endswith("T") else ZERO
    if match := re.fullmatch(r"c\[0x0\]\[(0x\w+|U?RZ)\]", operand):
        return register(f"c{(0 if match[1].endswith('Z') else int(match[1], 16)) + 4 * word}")
    return register(following(operand, word))


def following(name: str, count: int) -> str:
    """Return the name of the register that is `count` after this one."""
    return re.sub(r"(?<=R)\d+$", lambda number: str(int(number[0]) + count), name)


def model(name: str, modifiers: Sequence[str], operands: Sequence[str]) -> Sequence[Reader]:
    """Return the words of an instruction's result and then its predicates, as far as they are modelled."""
    values = [source(operand) for operand in operands]
    as_number = (lambda x: x) if "U32" in modifiers else signed
    match name:
        case "MOV" | "S2R" | "S2UR" | "CS2R" | "LDC":
            return [source(operands[0], word) for word in range(4)]
        case "R2UR":
            return [lambda warp: np.full(WARP_SIZE, _uniform(values[0](warp)))]
        case "HFMA2" if list(operands[:2]) == ["-RZ", "RZ"] and len(operands) == 4:
            # ptxas moves a constant this way when the integer pipe is busy.
            return [_pair_of_halves(*operands[2:])]
        case "IADD3" | "VIADD" if "16x2" not in modifiers:
            return _sum(values, operands)
        case "IMAD":
            return _multiply_add(modifiers, operands, values)
        case "LEA":
            return _shift_add(modifiers, operands, values)
        case "LOP3":
            result = computed(functools.partial(_look_up, int(operands[3], 16)), *values[:3])
            return [result, computed(lambda x, given: (x != 0) | given, result, values[4])]
        case "PLOP3" if not any(".SIGN" in operand for operand in operands):
            return [computed(lambda *x: _look_up(int(operands[3], 16), *x) & 1, *values[:3])]
        case "SHF":
            return [computed(functools.partial(_funnel_shift, modifiers), *values)]
        case "ISETP":
            compare = getattr(operator, next(each for each in modifiers if each in _COMPARISONS).lower())
            result = computed(lambda a, b: compare(as_number(a), as_number(b)), *values[:2])
            if "EX" in modifiers:
                # These are the high words, and the last operand is the result for the low ones.
                result = selected(computed(operator.eq, *values[:2]), values[3], result)
            return [computed(next(_LOGIC[each] for each in modifiers if each in _LOGIC), result, values[2])]
        case "SEL":
            return [selected(values[2], *values[:2])]
        case "IMNMX" | "VIMNMX" | "VIADDMNMX" if set(modifiers) <= {"U32"}:
            *terms, other, wants_smaller = values
            first = computed(lambda *x: sum(x), *terms)
            chosen = computed(lambda a, b, p: (as_number(a) < as_number(b)) == p, first, other, wants_smaller)
            return [selected(chosen, first, other)]
        case "IABS":
            return [computed(lambda x: abs(signed(x)), *values)]
        case "SGXT":
            return [computed(lambda x, n: x & (1 << n) - 1 if "U32" in modifiers else signed(x, n), *values)]
        case "PRMT" if not modifiers:
            return [computed(_permute, *values)]
        case "SHFL" if "IDX" in modifiers and operands[2] == "0x1f":
            return [lambda warp: _from_lane(warp, values[0](warp), values[1](warp))]
        case "ELECT":
            return [ZERO, lambda warp: (warp.lanes == 0).astype(int)]
        case "P2R":
            bits = [computed(lambda p, at=at: p << at, register(f"P{at}")) for at in predicates_in(operands[2])]
            kept = computed(lambda x, mask: x & ~mask, *values[1:])
            return [] if modifiers else [computed(lambda *x: sum(x), kept, *bits)]
        case "R2P":
            return [computed(lambda x, at=at: x >> at & 1, values[0]) for at in predicates_in(operands[1])]
    return []


def predicates_in(mask: str) -> list[int]:
    return [at for at in range(7) if not mask.startswith("0x") or int(mask, 16) >> at & 1]


def _sum(values: Sequence[Reader], operands: Sequence[str]) -> list[Reader]:
    """Return a sum and its two carries. The hardware negates a register as `~x + 1`, which carries if it is zero."""
    negated = [at for at, operand in enumerate(operands) if re.match(r"-[^0]", operand)]

    def carries(*terms: Lanes) -> Any:
        return (sum(terms) >> 32) + sum(terms[at] == 0 for at in negated)

    return [
        computed(lambda *terms: sum(terms), *values),
        *(computed(lambda *terms, least=least: carries(*terms) >= least, *values) for least in (1, 2)),
    ]


def _multiply_add(modifiers: Sequence[str], operands: Sequence[str], values: Sequence[Reader]) -> list[Reader]:
    low_word = computed(lambda a, b, *terms: a * b + sum(terms), *values)
    if not {"WIDE", "HI"} & set(modifiers):
        return [low_word]

    def wide(high: Lanes, a: Lanes, b: Lanes, *terms: Lanes) -> Any:
        return (a * b if "U32" in modifiers else signed(a) * signed(b)) + (high << 32) + sum(terms)

    def carries(high: Lanes, a: Lanes, b: Lanes, low: Lanes, *carry: Lanes) -> Any:
        return wide(high, a, b, low, *carry).view(np.uint64) < (high << 32 | low).view(np.uint64)

    sources = source(operands[2], 1), *values
    high = computed(lambda *x: wide(*x) >> 32, *sources)
    return [*([] if "HI" in modifiers else [low_word]), high, computed(carries, *sources)]


def _shift_add(modifiers: Sequence[str], operands: Sequence[str], values: Sequence[Reader]) -> list[Reader]:
    if "HI" not in modifiers:
        return _sum([computed(operator.lshift, values[0], values[2]), values[1]], operands[:2])
    if "SX32" in modifiers:
        values = [*values[:2], computed(lambda x: signed(x) >> 31, values[0]), *values[2:]]
    low, added, high, count, *carry = values
    shifted = computed(lambda low, high, count: (high << 32 | low) << count >> 32, low, high, count)
    return [] if operands[0][0] in "-~" else _sum([shifted, added, *carry], operands[:2])


def _look_up(table: int, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Apply a truth table to each bit."""
    result = np.zeros_like(a)
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _funnel_shift(modifiers: Sequence[str], low: Lanes, count: Lanes, high: Lanes) -> Any:
    bits = 64 if {"U64", "S64"} & set(modifiers) else 32
    count = count & (bits - 1) if "W" in modifiers else np.minimum(count, bits)
    both = high << 32 | low
    if "L" in modifiers:
        both <<= count
    elif {"S32", "S64"} & set(modifiers):
        both >>= count
    else:
        both = (both.view(np.uint64) >> count.view(np.uint64)).view(np.int64)
    return both >> 32 if "HI" in modifiers else both


def _permute(low: Lanes, selectors: Lanes, high: Lanes) -> Any:
    def byte(selector: Lanes) -> Any:
        chosen = (high << 32 | low) >> 8 * (selector & 7) & 0xFF
        return np.where(selector & 8, (chosen >> 7) * 0xFF, chosen)

    return sum(byte(selectors >> 4 * at) << 8 * at for at in range(4))


def _pair_of_halves(high: str, low: str) -> Reader:
    if "NAN" in high + low:
        return unknown
    return constant(int(np.array([float(low), float(high)], np.float16).view(np.uint32)[0]) & WORD, WARP_SIZE)


def _uniform(value: Lanes) -> int:
    """Return the value that all the lanes in which it is known agree on."""
    known = np.unique(value[value >= 0])
    return int(known[0]) if len(known) == 1 else UNKNOWN


def _from_lane(warp: Warp, value: Lanes, lane: Lanes) -> Lanes:
    return np.where(lane < 0, warp.unknown, value[lane % WARP_SIZE])
