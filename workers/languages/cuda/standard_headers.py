"""Stand-ins for the standard headers that device code commonly includes, by name.

nvcc takes these from the host's compiler, and NVRTC has none. It has the math functions, `printf`, `assert`, `memcpy`
and `size_t` built in, so their headers need little. The C++ ones lend libcu++'s names to the namespace `std`.
"""

import math

# Every source starts with this header, since nvcc includes math.h, limits.h and sys/types.h in every source.
IMPLICIT_HEADER = "__implicit.h"
# These must be the types that libcu++ gives the same global names.
_TYPES = {8: "char", 16: "short", 32: "int", 64: "long long"}
# Each of stdint.h's types has this width, by what follows `int` in its name.
_WIDTHS = {f"{kind}{bits}": bits for kind in ("", "_least", "_fast") for bits in _TYPES} | {"ptr": 64, "max": 64}
_MATH = """fabs fmin fmax fdim fmod remainder remquo fma sqrt cbrt hypot exp exp2 expm1 log log2 log10 log1p logb ilogb
    pow sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc lgamma tgamma floor ceil trunc round
    lround llround rint lrint llrint nearbyint copysign nextafter ldexp scalbn frexp modf"""
_MATH_CONSTANTS = {
    "M_E": "2.7182818284590452354",
    "M_LOG2E": "1.4426950408889634074",
    "M_LOG10E": "0.43429448190325182765",
    "M_LN2": "0.69314718055994530942",
    "M_LN10": "2.30258509299404568402",
    "M_PI": "3.14159265358979323846",
    "M_PI_2": "1.57079632679489661923",
    "M_PI_4": "0.78539816339744830962",
    "M_1_PI": "0.31830988618379067154",
    "M_2_PI": "0.63661977236758134308",
    "M_2_SQRTPI": "1.12837916709551257390",
    "M_SQRT2": "1.41421356237309504880",
    "M_SQRT1_2": "0.70710678118654752440",
}
_ALGORITHM = """#pragma once
namespace std {
template <class _Tp> constexpr const _Tp& min(const _Tp& __a, const _Tp& __b) { return __b < __a ? __b : __a; }
template <class _Tp> constexpr const _Tp& max(const _Tp& __a, const _Tp& __b) { return __a < __b ? __b : __a; }
template <class _Tp> constexpr const _Tp& clamp(const _Tp& __x, const _Tp& __low, const _Tp& __high) {
  return __x < __low ? __low : __high < __x ? __high : __x;
}
}
"""
# CUB's own umbrella header also has the algorithms that the host launches, which NVRTC cannot compile.
_CUB = {
    "block": """adjacent_difference discontinuity exchange histogram load merge_sort radix_rank radix_sort reduce scan
        store""",
    "warp": "exchange load merge_sort reduce scan store",
    "thread": "load operators reduce scan store",
}


def _in_std(*names: str) -> str:
    return f"namespace std {{ {' '.join(f'using ::{name};' for name in names)} }}\n"


def _including(*names: str) -> str:
    return "".join(f"#include <{name}>\n" for name in names)


def _from_libcudacxx(name: str) -> str:
    return _including(f"cuda/std/{name}") + "namespace std { using namespace ::cuda::std; }\n"


def _macros(**values: object) -> str:
    return "".join(
        f"#ifndef {name.partition('(')[0]}\n#define {name} {value}\n#endif\n" for name, value in values.items()
    )


def _typedefs(kind: str) -> str:
    type_, signed, unsigned = _TYPES[_WIDTHS[kind]], f"int{kind}_t", f"uint{kind}_t"
    return f"typedef signed {type_} {signed};\ntypedef unsigned {type_} {unsigned};\n" + _in_std(signed, unsigned)


def _integer_macros(kind: str) -> str:
    name, bits = f"INT{kind.upper()}", _WIDTHS[kind]
    signed, unsigned = {32: ("", "U"), 64: ("LL", "ULL")}.get(bits, ("", ""))
    macros = {f"{name}_MAX": f"{2 ** (bits - 1) - 1}{signed}", f"{name}_MIN": f"(-{name}_MAX - 1)"}
    macros[f"U{name}_MAX"] = f"{2**bits - 1}{unsigned}"
    if kind.isdigit() or kind == "max":
        macros |= {f"{name}_C(x)": f"x##{signed}".strip("#"), f"U{name}_C(x)": f"x##{unsigned}".strip("#")}
    return _macros(**macros)


def _float_limits(prefix: str, digits: int, max_exponent: int, suffix: str) -> str:
    """Define the limits of an IEEE type whose significand has so many binary digits."""
    epsilon, least = 2.0 ** (1 - digits), 2.0 ** (2 - max_exponent)
    largest = math.ldexp(2 - epsilon, max_exponent - 1)
    floats = {"MAX": largest, "MIN": least, "TRUE_MIN": least * epsilon, "EPSILON": epsilon}
    integers = {"MANT_DIG": digits, "DIG": int(-math.log10(epsilon)), "MAX_EXP": max_exponent}
    integers |= {
        "MIN_EXP": 3 - max_exponent,
        "MAX_10_EXP": int(math.log10(largest)),
        "MIN_10_EXP": int(math.log10(least)),
    }
    values = {name: f"{each!r}{suffix}" for name, each in floats.items()} | {n: f"({v})" for n, v in integers.items()}
    return _macros(**{f"{prefix}_{name}": value for name, value in values.items()})


_C_HEADERS = {
    "assert": "",
    "stdbool": "",
    "stdio": _in_std("printf"),
    "stdlib": _in_std("abs", "labs", "llabs", "malloc", "free", "size_t"),
    "string": _in_std("memcpy", "memset", "size_t"),
    "stddef": _in_std("size_t", "ptrdiff_t")
    + _macros(**{"offsetof(type, member)": "((size_t)__INTADDR__(&((type*)0)->member))"}),
    "stdint": "".join(_typedefs(kind) + _integer_macros(kind) for kind in _WIDTHS)
    + _macros(SIZE_MAX="18446744073709551615UL", PTRDIFF_MAX="9223372036854775807L"),
    "inttypes": _including("stdint.h"),
    # These are spelled as libcu++ spells them, or else its own definitions would each cause a warning.
    "limits": _macros(CHAR_BIT=8, CHAR_MIN="SCHAR_MIN", CHAR_MAX="SCHAR_MAX", SCHAR_MIN="(-128)", SCHAR_MAX=127)
    + _macros(UCHAR_MAX=255, SHRT_MAX="0x7fff", USHRT_MAX="0xffff", INT_MAX="0x7fffffff", UINT_MAX="0xffffffff")
    + _macros(
        LLONG_MAX=f"{2**63 - 1:#x}LL", ULLONG_MAX=f"{2**64 - 1:#x}UL", LONG_MAX="LLONG_MAX", ULONG_MAX="ULLONG_MAX"
    )
    + _macros(**{f"{name}_MIN": f"(-{name}_MAX - 1)" for name in ("SHRT", "INT", "LONG", "LLONG")}),
    "float": _macros(FLT_RADIX=2) + _float_limits("FLT", 24, 128, "F") + _float_limits("DBL", 53, 1024, ""),
    "math": _in_std(*(name + suffix for name in _MATH.split() for suffix in ("", "f")))
    + _in_std("abs", "isnan", "isinf", "isfinite", "signbit")
    + _macros(INFINITY="__builtin_bit_cast(float, 0x7f800000)", NAN="__builtin_bit_cast(float, 0x7fc00000)")
    + _macros(HUGE_VALF="INFINITY", HUGE_VAL="((double)INFINITY)", **_MATH_CONSTANTS),
}
_CXX_HEADERS = ("array", "bit", "complex", "functional", "limits", "optional", "tuple", "type_traits", "utility")
STANDARD_HEADERS = {
    **{f"{name}.h": f"#pragma once\n{text}" for name, text in _C_HEADERS.items()},
    **{f"c{name}": _including(f"{name}.h") for name in _C_HEADERS},
    **{name: _from_libcudacxx(name) for name in _CXX_HEADERS},
    "algorithm": _ALGORITHM,
    "initializer_list": "",
    "sys/types.h": "typedef unsigned short ushort;\ntypedef unsigned uint;\ntypedef unsigned long ulong;\n"
    "typedef long ssize_t;\n" + "".join(_typedefs(str(bits)) for bits in _TYPES),
    "cub/cub.cuh": _including(*(f"cub/{at}/{at}_{name}.cuh" for at, names in _CUB.items() for name in names.split())),
    # A header of the user's may have one of these names, so each is named by its path from this one.
    IMPLICIT_HEADER: "".join(
        f'#include "{name}.h"\n' for name in ("math", "limits", "stddef", "stdlib", "string", "sys/types")
    ),
}
