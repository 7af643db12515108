"""The protocols that stand for MLIR's classes declare nothing that either build lacks."""

from types import FunctionType

import pytest

from workers.compiler.ir import bindings
from workers.compiler.ir.contexts import back, front

# Each member of a protocol must exist on at least one of these classes.
CLASSES = {
    "AffineMap": ["AffineMap"],
    "Attribute": ["Attribute", "ArrayAttr", "DenseElementsAttr", "StringAttr"],
    "Attributes": ["OpAttributeMap"],
    "Block": ["Block"],
    "Items": ["OperationList"],
    "Location": ["Location"],
    "Op": ["Operation"],
    "Operands": ["OpOperandList"],
    "Region": ["Region"],
    "Type": ["FunctionType", "IntegerType", "MemRefType"],
    "Use": ["OpOperand"],
    "Value": ["BlockArgument", "OpResult"],
}
MEMBERS = [
    (name, member)
    for name, protocol in vars(bindings).items()
    if isinstance(protocol, type) and protocol.__module__ == bindings.__name__
    for member, definition in vars(protocol).items()
    if isinstance(definition, property | FunctionType) and member not in ("__init__", "__subclasshook__")
]


@pytest.mark.parametrize("build", [front.ir, back.ir], ids=["jaxlib", "upstream"])
def test_every_member_of_each_protocol_exists(build):
    assert {name for name, _ in MEMBERS} == set(CLASSES)
    missing = [
        (name, member)
        for name, member in MEMBERS
        if not any(hasattr(getattr(build, each), member) for each in CLASSES[name])
    ]
    assert missing == []
