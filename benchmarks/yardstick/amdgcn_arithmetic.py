"""Models of the instructions that compute addresses, counters and lane masks on gfx9, after AMD's CDNA 3 ISA manual."""

import operator
import re
from collections.abc import Callable, Sequence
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

WAVE_SIZE = 64
_LANES = np.arange(WAVE_SIZE)
_LOW_24, _LOW_16 = 0xFFFFFF, 0xFFFF
_Model = Callable[..., Any]

_LOGIC: dict[str, _Model] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
# These have one result of 32 bits. A name has no `s_` or `v_`, since those that exist in both forms agree.
_WORDS: dict[str, _Model] = {
    **{f"{name}_b32": function for name, function in _LOGIC.items()},
    **dict.fromkeys(("mov_b32", "accvgpr_read_b32", "accvgpr_write_b32", "accvgpr_mov_b32"), lambda a: a),
    **dict.fromkeys(("add_u32", "add_i32", "add3_u32"), lambda *terms: sum(terms)),
    **dict.fromkeys(("sub_u32", "sub_i32"), operator.sub),
    **dict.fromkeys(("mul_i32", "mul_lo_u32"), operator.mul),
    **{f"lshl{count}_add_u32": lambda a, b, count=count: (a << count) + b for count in range(1, 5)},
    "movk_i32": lambda a: signed(a, 16),
    "addk_i32": lambda a, b: a + signed(b, 16),
    "mulk_i32": lambda a, b: a * signed(b, 16),
    "sext_i32_i8": lambda a: signed(a, 8),
    "sext_i32_i16": lambda a: signed(a, 16),
    "subrev_u32": lambda a, b: b - a,
    "mul_hi_u32": lambda a, b: a * b >> 32,
    "mul_hi_i32": lambda a, b: signed(a) * signed(b) >> 32,
    "mul_u32_u24": lambda a, b: (a & _LOW_24) * (b & _LOW_24),
    "mul_i32_i24": lambda a, b: signed(a, 24) * signed(b, 24),
    "mad_u32_u24": lambda a, b, c: (a & _LOW_24) * (b & _LOW_24) + c,
    "mad_i32_i24": lambda a, b, c: signed(a, 24) * signed(b, 24) + c,
    "min_u32": np.minimum,
    "max_u32": np.maximum,
    "min_i32": lambda a, b: np.minimum(signed(a), signed(b)),
    "max_i32": lambda a, b: np.maximum(signed(a), signed(b)),
    "med3_i32": lambda *numbers: np.sort([signed(each) for each in numbers], axis=0)[1],
    "lshl_b32": lambda a, n: a << (n & 31),
    "lshr_b32": lambda a, n: a >> (n & 31),
    "ashr_i32": lambda a, n: signed(a) >> (n & 31),
    "lshlrev_b32": lambda n, a: a << (n & 31),
    "lshrrev_b32": lambda n, a: a >> (n & 31),
    "ashrrev_i32": lambda n, a: signed(a) >> (n & 31),
    "lshl_add_u32": lambda a, n, b: (a << (n & 31)) + b,
    "add_lshl_u32": lambda a, b, n: (a + b) << (n & 31),
    "lshl_or_b32": lambda a, n, b: a << (n & 31) | b,
    "and_or_b32": lambda a, b, c: a & b | c,
    "or3_b32": lambda a, b, c: a | b | c,
    "xad_u32": lambda a, b, c: (a ^ b) + c,
    "bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
    "bfe_u32": lambda a, first, count: a >> (first & 31) & (1 << (count & 31)) - 1,
    "bfe_i32": lambda a, first, count: signed(signed(a) >> (first & 31), count & 31),
    "alignbit_b32": lambda high, low, n: (high << 32 | low) >> (n & 31),
    "mbcnt_lo_u32_b32": lambda mask, a: np.bitwise_count(mask & (1 << np.minimum(_LANES, 32)) - 1) + a,
    "mbcnt_hi_u32_b32": lambda mask, a: np.bitwise_count(mask & (1 << np.maximum(_LANES - 32, 0)) - 1) + a,
    "add_u16": lambda a, b: (a + b) & _LOW_16,
    "sub_u16": lambda a, b: (a - b) & _LOW_16,
    "mul_lo_u16": lambda a, b: a * b & _LOW_16,
    "lshlrev_b16": lambda n, a: a << (n & 15) & _LOW_16,
    "lshrrev_b16": lambda n, a: (a & _LOW_16) >> (n & 15),
}
# These have one result of 64 bits, and take each operand as wide as it is written.
_PAIRS: dict[str, _Model] = {
    **{f"{name}_b64": function for name, function in _LOGIC.items()},
    "mov_b64": lambda a: a,
    "lshl_b64": lambda a, n: a << (n & 63),
    "lshr_b64": lambda a, n: _shift_right(a, n),
    "ashr_i64": lambda a, n: a >> (n & 63),
    "lshlrev_b64": lambda n, a: a << (n & 63),
    "lshrrev_b64": lambda n, a: _shift_right(a, n),
    "ashrrev_i64": lambda n, a: a >> (n & 63),
    "bfe_u64": lambda a, field: _shift_right(a, field) & (1 << (field >> 16 & 127)) - 1,
    "bfe_i64": lambda a, field: signed(a >> (field & 63), field >> 16 & 127),
    "lshl_add_u64": lambda a, n, b: (a << n) + b,
    "mad_u64_u32": lambda a, b, c: (a & WORD) * (b & WORD) + c,
    "mad_i64_i32": lambda a, b, c: signed(a) * signed(b) + c,
}
_WITH_CARRY: dict[str, _Model] = {
    "add": lambda *terms: sum(terms),
    "sub": lambda a, *others: a - sum(others),
    "subrev": lambda a, b, borrow=0: b - a - borrow,
}


def words_of(operand: str) -> list[str]:
    """Return the names of the 32-bit registers that an operand stands for, which are none for a constant."""
    if match := re.fullmatch(r"([vsa])\[(\d+):(\d+)\]", operand):
        return [f"{match[1]}{number}" for number in range(int(match[2]), int(match[3]) + 1)]
    if operand in ("vcc", "exec"):
        return [f"{operand}_lo", f"{operand}_hi"]
    return [operand] if re.fullmatch(r"[vsa]\d+|m0|(vcc|exec)_(lo|hi)", operand) else []


def source(operand: str, word: int = 0) -> Reader:
    if re.fullmatch(r"-?(\d+|0x[0-9a-f]+)", operand):
        return constant(int(operand, 0) >> 32 * word, WAVE_SIZE)
    if not (names := words_of(operand)):
        return unknown
    return register(names[word]) if word < len(names) else constant(0, WAVE_SIZE)


def lane_mask(operand: str) -> Reader:
    """Read a pair of scalar registers as one bit for each lane."""
    return computed(lambda low, high: (high << 32 | low) >> _LANES & 1, source(operand), source(operand, 1))


def model(name: str, operands: Sequence[str]) -> Sequence[Reader]:
    """Return the words of an instruction's results, and then SCC if it is a scalar one, as far as they are modelled."""
    unit, _, base = name.partition("_")
    values = [source(operand) for operand in operands]
    if match := re.fullmatch(r"cmp(k?)_(eq|ne|lg|lt|le|gt|ge)_([iu])(16|32|64)", base):
        result = _comparison(match, operands)
        return [result] if unit == "s" else _as_mask(result)
    if match := re.fullmatch(r"v_(add|sub)[cb]?(rev)?_co_u32|s_(add|sub)[cb]?_u32", name):
        function = _WITH_CARRY["".join(filter(None, match.groups()))]
        if base[3] in "cb":
            values[2:] = [register("scc") if unit == "s" else lane_mask(operands[2])]
        carry = computed(lambda *terms: function(*terms) >> 32 != 0, *values)
        return [computed(function, *values), *([carry] if unit == "s" else _as_mask(carry))]
    if base in ("cselect_b32", "cselect_b64"):
        words = range(int(base[-2:]) // 32)
        return [selected(register("scc"), *(source(each, word) for each in operands)) for word in words]
    if base == "cndmask_b32":
        return [selected(lane_mask(operands[2]), values[1], values[0])]
    if base in ("bitcmp0_b32", "bitcmp1_b32"):
        return [computed(lambda a, n: a >> (n & 31) & 1 == int(base[6]), *values)]
    if base in ("bitset0_b32", "bitset1_b32"):
        return [computed(lambda a, n: a & ~(1 << n) | int(base[6]) << n, *values)]
    if base in ("readfirstlane_b32", "readlane_b32"):
        return [lambda warp: _from_lane(warp, *values)]
    if name in ("s_bfe_u32", "s_bfe_i32"):
        values.append(computed(lambda field: field >> 16, values[1]))
    if base in _WORDS:
        results = [computed(_WORDS[base], *values)]
    elif base in _PAIRS:
        # A low word mostly does not depend on the high words, and LLVM then leaves those undefined.
        low = _on_pairs(_PAIRS[base], operands) if "shr" in base else computed(_PAIRS[base], *values)
        results = [low, _on_pairs(lambda *x: _PAIRS[base](*x) >> 32, operands)]
        if base.startswith("bfe"):
            # A field is modelled only within the low word, where it lies in a zero or sign extension.
            fits = computed(lambda field: (field & 63) + (field >> 16 & 127) <= 32, values[1])
            high = computed(lambda *x: _PAIRS[base](*x) >> 32, *values)
            results = [selected(fits, each, unknown) for each in (low, high)]
    else:
        return []
    if unit == "s" and re.fullmatch(rf"({'|'.join(_LOGIC)}|lshl|lshr|ashr|bfe)_\w+", base):
        return [*results, computed(lambda *words: sum(words) != 0, *results)]
    return results


def model_of_parts(name: str, operands: Sequence[str], flags: Sequence[str]) -> Sequence[Reader]:
    """Model an instruction in its SDWA form, which may take a byte or a half of each operand."""
    selections = dict(flag.partition(":")[::2] for flag in flags)
    function = _WORDS.get(name.removeprefix("v_").removesuffix("_sdwa"))
    if not function or selections.get("dst_sel") != "DWORD":
        return []

    def part(operand: str, selection: str) -> Reader:
        bits = {"BYTE": 8, "WORD": 16, "DWORD": 32}[selection.partition("_")[0]]
        first = bits * int(selection.partition("_")[2] or 0)
        return computed(lambda x: x >> first & (1 << bits) - 1, source(operand))

    return [computed(function, *(part(each, selections[f"src{at}_sel"]) for at, each in enumerate(operands)))]


def _on_pairs(function: _Model, operands: Sequence[str]) -> Reader:
    def joined(*words: Lanes) -> Any:
        return function(*(high << 32 | low for low, high in zip(words[::2], words[1::2], strict=True)))

    return computed(joined, *(source(operand, word) for operand in operands for word in (0, 1)))


def _comparison(match: re.Match[str], operands: Sequence[str]) -> Reader:
    has_short_constant, relation, kind, bits = match[1], match[2].replace("lg", "ne"), match[3], int(match[4])

    def number(value: Lanes, bits: int) -> Any:
        if bits == 64:
            return value if kind == "i" else value.view(np.uint64)
        return signed(value, bits) if kind == "i" else value & (1 << bits) - 1

    def compare(a: Lanes, b: Lanes) -> Any:
        return getattr(operator, relation)(number(a, bits), number(b, 16 if has_short_constant else bits))

    return _on_pairs(compare, operands)


def _as_mask(bits: Reader) -> list[Reader]:
    """Pack a bit of each lane into two scalar registers. A lane that is switched off gives 0."""
    enabled = selected(lane_mask("exec"), bits, constant(0, WAVE_SIZE))

    def half(warp: Warp, first: int) -> Lanes:
        lanes = enabled(warp)[first : first + 32]
        return np.full(WAVE_SIZE, UNKNOWN if lanes.min() < 0 else (lanes << _LANES[:32]).sum())

    return [lambda warp: half(warp, 0), lambda warp: half(warp, 32)]


def _shift_right(value: Lanes, count: Lanes) -> Any:
    return (value.view(np.uint64) >> (count & 63).view(np.uint64)).view(np.int64)


def _from_lane(warp: Warp, value: Reader, lane: Reader | None = None) -> Lanes:
    chosen = lane(warp)[0] if lane else np.argmax(lane_mask("exec")(warp) != 0)
    return np.full(WAVE_SIZE, UNKNOWN if chosen < 0 else value(warp)[chosen % WAVE_SIZE])
