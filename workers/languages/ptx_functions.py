"""Describes the kernels in PTX, from their headers and from the report that `ptxas -v` prints about them.

.visible .entry scale(.param .u64 scale_param_0, .param .align 2 .b8 scale_param_1[2]) .maxntid 256, 1, 1 {
"""

import dataclasses
import math
import re

from workers.compiler.backends.nvidia.cubin import usage_in
from workers.languages.unit import DeviceFunction, Parameter

_ENTRY = re.compile(r"^(?:\.\w+\s+)*\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)\{", re.MULTILINE)
_TYPE, _LENGTH = re.compile(r"\.([busf])(\d+)\b"), re.compile(r"\[(\d+)\]")
_KINDS = {"b": "uint", "u": "uint", "s": "int", "f": "float"}


def functions_in(ptx: str, report: str | None) -> list[DeviceFunction]:
    """List the kernels in their order. PTX that was not assembled has no `report`."""
    return [
        DeviceFunction(
            name,
            name,
            tuple(_parameter(each) for each in parameters.split(",") if each.strip()),
            block_size=_threads("reqntid", directives),
            max_block_size=_threads("maxntid", directives),
            **({} if report is None else dataclasses.asdict(usage_in(report, name))),
        )
        for name, parameters, directives in _ENTRY.findall(ptx)
    ]


def _parameter(declaration: str) -> Parameter:
    kind, bits = _TYPE.findall(declaration)[0]
    if length := _LENGTH.search(declaration):
        return Parameter(int(bits) // 8 * int(length[1]))
    if ".ptr" in declaration:
        return Parameter(int(bits) // 8, is_pointer=True)
    return Parameter(int(bits) // 8, f"{_KINDS[kind]}{bits}")


def _threads(directive: str, directives: str) -> int | None:
    sizes = re.search(rf"\.{directive}([\d,\s]+)", directives)
    return math.prod(map(int, sizes[1].split(","))) if sizes else None
