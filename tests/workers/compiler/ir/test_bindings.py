"""The protocols that stand for MLIR's classes say nothing that either build lacks."""

import subprocess
import sys

# MLIR stays out of the test process, as it does out of a user's.
_CHECK = """
from types import FunctionType

from workers.compiler.ir import bindings
from workers.compiler.ir.contexts import back, front

# Each member of a protocol must exist on at least one of these classes.
CLASSES = {
    "AffineMap": "AffineMap",
    "Attribute": "Attribute ArrayAttr DenseElementsAttr StringAttr",
    "Attributes": "OpAttributeMap",
    "Block": "Block",
    "Items": "OperationList",
    "Location": "Location",
    "Op": "Operation",
    "Operands": "OpOperandList",
    "Region": "Region",
    "Type": "FunctionType IntegerType MemRefType",
    "Use": "OpOperand",
    "Value": "BlockArgument OpResult",
}
for name, protocol in vars(bindings).items():
    if isinstance(protocol, type) and protocol.__module__ == bindings.__name__:
        for member, definition in vars(protocol).items():
            if isinstance(definition, (property, FunctionType)) and member not in ("__init__", "__subclasshook__"):
                for build in (front.ir, back.ir):
                    exists = any(hasattr(getattr(build, each), member) for each in CLASSES[name].split())
                    print(exists, build.__name__, f"{name}.{member}")
"""


def test_every_member_of_each_protocol_exists_in_both_builds():
    lines = subprocess.run(
        [sys.executable, "-c", _CHECK], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert "True mlir.ir Op.operands" in lines
    assert "True jaxlib.mlir.ir Op.get_asm" in lines
    assert [line for line in lines if not line.startswith("True")] == []
