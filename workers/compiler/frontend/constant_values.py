"""Reads the tensor in a constant op's `value` attribute, in jaxlib's MLIR.

It is read from its printed form, because the bindings cannot read a resource, a complex constant or a narrow float.
"""

import functools
import math
import re
from dataclasses import dataclass

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Attribute, Op, TensorType, Type, body_of
from workers.compiler.ir.elements import ELEMENTS

_DENSE = re.compile(r'(dense|dense_resource)<("[^"]*"|[^>]*)> : (tensor<[^<>]*(?:<\w+>)?>)')
# MLIR prints a tensor with more elements than this in hexadecimal, and any other as a list of numbers.
_MAX_LISTED = 100


@dataclass(frozen=True)
class Constant:
    op: Op
    # This is None for a complex tensor, which the bindings cannot hold.
    value: Attribute | None
    is_resource: bool
    # This is the text between the angle brackets: a number, a list, a hexadecimal string or a resource's name.
    contents: str
    type_: Type

    @property
    def is_splat(self) -> bool:
        """Whether it is one number for every element, which is whatever is not empty, a list or a string."""
        return not self.is_resource and self.contents[:1] not in ("", "[", '"')

    @property
    def is_hexadecimal(self) -> bool:
        return not self.is_resource and self.contents.startswith('"0x')

    @property
    def resource_name(self) -> str:
        """The resource's name. MLIR puts one that is not an identifier in quotes, with escapes."""
        is_quoted = self.contents.startswith('"')
        return str(front.attribute(self.contents).value_bytes.decode(errors="replace")) if is_quoted else self.contents

    @property
    def is_defined(self) -> bool:
        """Whether the source holds the bytes of this resource. There may be none, for an empty tensor."""
        return self._resource_bytes is not None

    @functools.cached_property
    def data(self) -> bytes:
        """Its bytes as memory holds them. They are empty for a resource with no definition, and for a complex list."""
        type_ = TensorType.of(self.type_)
        if self.is_resource or self.is_hexadecimal:
            data = (self._resource_bytes or b"") if self.is_resource else bytes.fromhex(self.contents[len('"0x') : -1])
            return bytes(map(bool, data)) if type_.element == "i1" else data
        if self.value is None:
            return b""
        # The list is repeated until it is long enough to be printed in hexadecimal, which spares parsing its numbers.
        count = math.prod(size or 0 for size in type_.sizes or ())
        repeats = _MAX_LISTED // count + 1
        longer = f"dense<[{', '.join([self.contents] * repeats)}]> : tensor<{repeats}x{type_.body}>"
        printed = str(front.ir.Attribute.parse(longer, front.context))
        return bytes.fromhex(printed.split('"')[1].removeprefix("0x"))[: count * ELEMENTS[type_.element].bytes]

    @functools.cached_property
    def _resource_bytes(self) -> bytes | None:
        """Read the resource by printing a module that holds only this op.

        The resource is printed after the module, in hexadecimal: four bytes of alignment, and then the data.
        """
        module = front.module()
        with front.at(body_of(module)):
            front.clone(self.op)
        printed = re.search(r': "0x.{8}(\w*)"\s*}\s*}\s*#-}', module.get_asm(assume_verified=True))
        return bytes.fromhex(printed[1]) if printed else None


def constant_in(op: Op) -> Constant | None:
    """Return the op's constant, or None if it has no dense value or that has been elided."""
    try:
        value = op.attributes["value"] if "value" in op.attributes else None  # noqa: SIM401
        text = str(value)
    except TypeError:
        # The bindings raise this for a dense complex attribute, but they can print the op that holds it.
        value, text = None, op.get_asm(print_generic_op_form=True, use_local_scope=True).partition("value = ")[2]
    if not (match := _DENSE.match(text)) or match[2] == "__elided__":
        return None
    return Constant(op, value, match[1] == "dense_resource", match[2], front.type(match[3]))
