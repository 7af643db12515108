"""Stand-ins for the few standard headers that device code commonly includes, by name.

nvcc takes these from the host's compiler, and NVRTC has none. It has the math functions, `printf`, `assert`, `memcpy`
and `size_t` built in, so their headers need little. The C++ ones lend libcu++'s names to the namespace `std`.
"""

# These must be the types that libcu++ gives the same global names.
_WIDTHS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_INTEGERS = {
    **{f"int{bits}_t": f"signed {type_}" for bits, type_ in _WIDTHS.items()},
    **{f"uint{bits}_t": f"unsigned {type_}" for bits, type_ in _WIDTHS.items()},
    **dict.fromkeys(("intptr_t", "intmax_t"), "long long"),
    **dict.fromkeys(("uintptr_t", "uintmax_t"), "unsigned long long"),
}
_MATH = """abs fabs fmin fmax fmod fma sqrt cbrt hypot exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos
    atan atan2 sinh cosh tanh erf erfc floor ceil trunc round rint nearbyint copysign ldexp frexp
    isnan isinf isfinite signbit"""


def _in_std(*names: str) -> str:
    return f"namespace std {{ {' '.join(f'using ::{name};' for name in names)} }}\n"


def _from_libcudacxx(name: str) -> str:
    return f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"


def _macros(**values: object) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in values.items())


def _integer_limits(bits: int) -> str:
    signed, unsigned = {32: ("", "U"), 64: ("LL", "ULL")}.get(bits, ("", ""))
    limits = {"INT{}_MAX": f"{2 ** (bits - 1) - 1}{signed}", "UINT{}_MAX": f"{2**bits - 1}{unsigned}"}
    limits["INT{}_MIN"] = f"(-INT{bits}_MAX - 1)"
    return _macros(**{name.format(bits): value for name, value in limits.items()})


_C_HEADERS = {
    "assert": "",
    "stdio": "",
    "stdlib": "",
    "string": "",
    "stddef": _in_std("size_t", "ptrdiff_t"),
    "stdint": "".join(f"typedef {type_} {name};\n" for name, type_ in _INTEGERS.items())
    + _in_std(*_INTEGERS)
    + "".join(map(_integer_limits, _WIDTHS)),
    "limits": "#include <cuda/std/climits>\n",
    "float": _macros(
        FLT_MAX="3.40282346638528859812e+38F",
        FLT_MIN="1.17549435082228750797e-38F",
        FLT_EPSILON="1.1920928955078125e-7F",
        DBL_MAX="1.79769313486231570815e+308",
        DBL_MIN="2.22507385850720138309e-308",
        DBL_EPSILON="2.22044604925031308085e-16",
    ),
    "math": _in_std(*_MATH.split())
    + _macros(
        INFINITY="__builtin_bit_cast(float, 0x7f800000)",
        NAN="__builtin_bit_cast(float, 0x7fc00000)",
        M_E="2.7182818284590452354",
        M_LOG2E="1.4426950408889634074",
        M_LN2="0.69314718055994530942",
        M_PI="3.14159265358979323846",
        M_2_SQRTPI="1.12837916709551257390",
        M_SQRT2="1.41421356237309504880",
        M_SQRT1_2="0.70710678118654752440",
    ),
}
STANDARD_HEADERS = {
    **{f"{name}.h": f"#pragma once\n{text}" for name, text in _C_HEADERS.items()},
    **{f"c{name}": f"#include <{name}.h>\n" for name in _C_HEADERS},
    **{name: _from_libcudacxx(name) for name in ("array", "limits", "tuple", "type_traits", "utility")},
}
