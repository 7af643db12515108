"""Describes the kernel that Triton has made: its parameters, what it assumes of them, and the resources it needs."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgpack

from workers.compiler.tools.elf import first_note
from workers.languages.ptx_functions import functions_in
from workers.languages.unit import CodeError, DeviceFunction, Parameter, Unit
from workers.spec.languages.language import SourceError
from workers.spec.languages.triton import DTYPES, Argument, Triton

_ADDRESS_BYTES, _REGISTER_BYTES = 8, 4
_MAX_TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class CheckedParameter(Parameter):
    """A parameter that a launch must check or supply. One of size 0 is given by the caller, but is not passed."""

    multiple_of: int = 1
    max_bytes: int | None = None
    value: str | None = None
    # A hidden parameter points to this many bytes for each block.
    scratch_bytes: int = 0


def describe(
    unit: Unit[Triton], facts: Mapping[str, Any], image: bytes, ptx: str | None, report: str
) -> DeviceFunction:
    """`facts` is the metadata that Triton's stages have filled in, and `report` is what its assembler has printed."""
    (function,) = functions_in(ptx, report) if ptx else _functions_in_hsaco(image)
    parameters = function.parameters
    # A descriptor becomes several parameters, which only Triton's own launcher can make.
    if not _has_descriptors(unit.settings):
        # Triton appends two pointers to every kernel's parameters: to its scratch memory, and to its profiler's.
        scratch = CheckedParameter(_ADDRESS_BYTES, is_pointer=True, is_hidden=True)
        parameters = (
            *map(_parameter, unit.settings.arguments),
            dataclasses.replace(scratch, name="scratch", scratch_bytes=facts["global_scratch_size"] or 0),
            dataclasses.replace(scratch, name="profile_scratch"),
        )
        if [each.size for each in parameters if each.size] != [each.size for each in function.parameters]:
            raise CodeError(SourceError(message="the `arguments` are not those of the function in the IR"))
    return dataclasses.replace(
        function,
        source_name=unit.settings.function or function.name,
        parameters=parameters,
        block_size=facts["num_warps"] * facts["warp_size"],
        dynamic_shared_memory=facts["shared"],
    )


def launch_refusal(unit: Unit[Triton], facts: Mapping[str, Any], function: DeviceFunction) -> str | None:
    """Complete "it" with why `farm.load` cannot launch the kernel, if it cannot. Triton builds such a kernel too."""
    device, name = unit.target.device, unit.target.name
    assert device
    needs = (
        ("bytes of shared memory", facts["shared"] + (function.shared_memory or 0), device.max_dynamic_shared_memory),
        ("threads in a block", function.block_size or 0, device.max_threads_per_block),
        ("columns of tensor memory", facts.get("tmem_size") or 0, _MAX_TENSOR_MEMORY_COLUMNS),
    )
    for resource, needed, available in needs:
        if needed > available:
            return f"does not fit: it needs {needed:,} {resource}, and {name} has {available:,}"
    special = {
        "takes a tensor descriptor": _has_descriptors(unit.settings),
        "runs in clusters": facts["num_ctas"] > 1 or facts.get("clc"),
        "needs a cooperative launch": facts["launch_cooperative_grid"],
    }
    return next((f"{what}, so only Triton can launch it" for what, holds in special.items() if holds), None)


def _has_descriptors(settings: Triton) -> bool:
    return any(each.type.startswith("tensordesc") for each in settings.arguments)


def _parameter(argument: Argument) -> CheckedParameter:
    element, is_pointer = argument.type.removeprefix("*k").removeprefix("*"), argument.type.startswith("*")
    if element not in DTYPES and argument.type != "constexpr":
        raise CodeError(SourceError(message=f"the argument {argument.name!a} has the unknown type {argument.type!a}"))
    bits = int(digits[0]) if (digits := re.search(r"\d+", element)) else 0
    return CheckedParameter(
        _ADDRESS_BYTES if is_pointer else -(-bits // 8),
        DTYPES.get(element),
        is_pointer=is_pointer,
        is_const=argument.type.startswith("*k"),
        name=argument.name,
        type=argument.type,
        multiple_of=argument.multiple_of,
        max_bytes=2**31 - 1 if argument.is_small else None,
        value=argument.value,
    )


def _functions_in_hsaco(image: bytes) -> list[DeviceFunction]:
    return [
        DeviceFunction(
            note[".name"],
            note[".name"],
            # The driver supplies those that are hidden.
            tuple(Parameter(each[".size"]) for each in note[".args"] if not each[".value_kind"].startswith("hidden")),
            registers=note[".vgpr_count"],
            shared_memory=note[".group_segment_fixed_size"],
            spill_bytes=_REGISTER_BYTES * (note[".vgpr_spill_count"] + note[".sgpr_spill_count"]),
            stack_bytes=note[".private_segment_fixed_size"],
        )
        for note in msgpack.unpackb(first_note(image))["amdhsa.kernels"]
    ]
