"""Adds what a kernel's symbol says to its description: its name in the source, and its parameters' C++ types.

PTX gives only each parameter's size. `_Z5scaleIfEvPKT_i` is `void scale<float>(float const*, int)`, so a launch can
check its arguments. An `extern "C"` kernel's symbol says nothing, and its description stays as it is.
"""

import ctypes
import dataclasses
import functools
import re

from workers.languages.unit import DeviceFunction, Parameter
from workers.spec.toolchain import tool_path

# This is `llvm::itaniumDemangle(std::string_view, bool)`. The program `llvm-cxxfilt` takes as long to start as a small
# kernel takes to compile.
_DEMANGLE = "_ZN4llvm15itaniumDemangleESt17basic_string_viewIcSt11char_traitsIcEEb"
_INTEGERS = {"short": 16, "int": 32, "long": 64, "long long": 64}
_DTYPES = {
    **{name: f"int{bits}" for name, bits in _INTEGERS.items()},
    **{f"unsigned {name}": f"uint{bits}" for name, bits in _INTEGERS.items()},
    "bool": "bool",
    "char": "int8",
    "signed char": "int8",
    "unsigned char": "uint8",
    "float": "float32",
    "double": "float64",
    "__half": "float16",
    "__nv_bfloat16": "bfloat16",
    "__nv_fp8_e4m3": "float8_e4m3fn",
    "__nv_fp8_e5m2": "float8_e5m2",
}


def with_signature(function: DeviceFunction) -> DeviceFunction:
    if not (declaration := _demangled(function.name)):
        return function
    *before, listed = _split(declaration[:-1], "(")
    name, types = "(".join(before).removeprefix("void "), [each.strip() for each in _split(listed, ",") if each]
    # A pack that is empty or dependent is not spelled out one type for each parameter.
    if len(types) != len(function.parameters):
        return dataclasses.replace(function, source_name=name)
    return dataclasses.replace(function, source_name=name, parameters=tuple(map(_typed, function.parameters, types)))


def _typed(parameter: Parameter, type_: str) -> Parameter:
    if type_.endswith(("*", "&")):
        pointee = type_[:-1]
        dtype = _DTYPES.get(re.sub(r" (const|volatile)\b", "", pointee))
        is_const = pointee.removesuffix(" volatile").endswith(" const")
        return Parameter(parameter.size, dtype, is_pointer=True, is_const=is_const, type=type_)
    # An enum or a dependent type, such as `Traits<T>::Index`, is known no better than from the PTX.
    return Parameter(parameter.size, _DTYPES[type_], type=type_) if type_ in _DTYPES else parameter


def _split(text: str, separator: str) -> list[str]:
    """Split text at each separator that no bracket encloses, where a bracket counts only if it is closed after it."""
    pieces, depth, end = [], 0, len(text)
    for at in reversed(range(len(text))):
        if text[at] == separator and not depth:
            pieces.append(text[at + 1 : end])
            end = at
        else:
            depth += (text[at] in ")>]") - (text[at] in "(<[")
    return [text[:end], *reversed(pieces)]


@functools.cache
def _demangler() -> "ctypes._NamedFuncPointer":
    function = ctypes.CDLL(str(tool_path("libllvm")))[_DEMANGLE]
    function.argtypes, function.restype = (ctypes.c_size_t, ctypes.c_char_p, ctypes.c_bool), ctypes.c_void_p
    return function


def _demangled(symbol: str) -> str | None:
    if not symbol.startswith("_Z") or not (address := _demangler()(len(symbol), symbol.encode(), True)):
        return None
    text = ctypes.string_at(address).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return text if text.endswith(")") else None
