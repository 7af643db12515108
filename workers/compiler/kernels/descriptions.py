"""Turns a kernel into bytes that describe it completely, and back. Their digest is the kernel's identity in the cache.

A description has no trace of the program around the kernel, so equal kernels of different models have equal bytes. A
kernel that is loaded from one is named after its kind and that digest, such as `farm_contraction_3f9c0a12e47b58d6`.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import msgpack

from cache.keys import digest_of
from workers.compiler.ir.contexts import back
from workers.compiler.ir.core import body_of, ops_in
from workers.compiler.ir.elements import ELEMENTS, Element
from workers.compiler.kernels import kernel as kernel_module
from workers.compiler.kernels.body import Body
from workers.compiler.kernels.kernel import Kernel, KernelModule

# A name has this many digits of the digest. Two kernels of one model share them with a chance of 2^-64.
_NAME_DIGITS = 16


def describe(kernel: Kernel, has_huge_tensors: bool) -> bytes:
    """Return the kernel's description. `has_huge_tensors` is the field of its `KernelModule`."""
    return bytes(msgpack.packb([dataclasses.replace(kernel, name=""), has_huge_tensors], default=_fields_of))


def name_of(kernel: Kernel, description: bytes) -> str:
    kind = re.sub(r"(?<=.)(?=[A-Z])", "_", type(kernel).__name__).lower()
    return f"farm_{kind}_{digest_of(description)[:_NAME_DIGITS]}"


def is_named_by_contents(kernel: Kernel) -> bool:
    """Whether the kernel has its name from `name_of`. Any other name ends in `_kernel_` and a small number."""
    return bool(re.search(rf"_[0-9a-f]{{{_NAME_DIGITS}}}$", kernel.name))


def load(descriptions: Sequence[bytes]) -> KernelModule:
    """Make a module of the described kernels, in their order."""
    module = back.module()
    bodies: dict[str, Body] = {}

    def rebuilt(fields: dict[str, Any]) -> object:
        match fields.pop("type"):
            case "Element":
                return ELEMENTS[fields["name"]]
            case "Body":
                if fields["text"] not in bodies:
                    parsed = back.ir.Module.parse(fields["text"], back.context).operation
                    body_of(module).append(function := ops_in(body_of(parsed))[0])
                    function.attributes["sym_name"] = back.string(name := f"element_{len(bodies)}")
                    bodies[fields["text"]] = Body(name, function, **fields)
                return bodies[fields["text"]]
            case name:
                return getattr(kernel_module, name)(**fields)

    kernels, has_huge_tensors = [], False
    for description in descriptions:
        kernel, has_huge_tensors = msgpack.unpackb(description, object_hook=rebuilt, use_list=False)
        kernels.append(dataclasses.replace(kernel, name=name_of(kernel, description)))
    return KernelModule(module, tuple(kernels), has_huge_tensors)


def _fields_of(value: object) -> dict[str, Any]:
    """Return one of the dataclasses in a kernel as a map. A body counts by its text, and not by its name."""
    if isinstance(value, Element):
        fields: dict[str, Any] = {"name": value.name}
    elif isinstance(value, Body):
        fields = {"text": value.text, "instructions": value.instructions, "has_loops": value.has_loops}
    else:
        fields = {name: getattr(value, name) for name in type(value).__dataclass_fields__}  # type: ignore[attr-defined]
    return {"type": type(value).__name__, **fields}
