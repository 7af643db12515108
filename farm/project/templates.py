"""Makes the source of an elementwise TensorFlow kernel, from an op's name or a `.tmpl` file, and a pair of types.

A template is MLIR with the placeholders of TensorFlow's kernel generator, such as `elem_type` and `output_type`.
"""

import codecs
import functools
import re

from farm.errors import UsageError
from workers.compiler.frontend.scalar.tensorflow_rules import RULES
from workers.compiler.ir.elements import ELEMENTS
from workers.spec.spelling import suggest

# This maps a manifest's name for each type to TensorFlow's.
TYPES = {
    "i1": "DT_BOOL",
    **{f"i{bits}": f"DT_INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"DT_UINT{bits}" for bits in (8, 16, 32, 64)},
    "f16": "DT_HALF",
    "bf16": "DT_BFLOAT16",
    "f32": "DT_FLOAT",
    "f64": "DT_DOUBLE",
    "c64": "DT_COMPLEX64",
    "c128": "DT_COMPLEX128",
}
_COMPLEX = {"c64": "complex<f32>", "c128": "complex<f64>"}
_SHORT = {element: short for short, element in _COMPLEX.items()}
_OTHER_SPELLINGS = {
    **_SHORT,
    **{each.dtype: _SHORT.get(name, name) for name, each in ELEMENTS.items() if name != "index"},
}
# The search for a column takes time for the square of the line's length.
_MAX_SEARCHED_COLUMNS = 2000


def find_type(name: str) -> str:
    """Return the manifest's name for a type, given that or its name in MLIR or NumPy."""
    spelling = _OTHER_SPELLINGS.get(name.lower(), name.lower())
    if spelling not in TYPES:
        raise UsageError(f"unknown type '{name}'. {suggest(name, TYPES, 'The types are ' + ', '.join(TYPES) + '.')}")
    return spelling


def find_op(name: str) -> str:
    if (op := name.strip().removeprefix("tf.")) not in RULES:
        raise UsageError(f"unknown op '{name}'. {suggest(op, RULES, 'Give an elementwise TensorFlow op.')}")
    return op


def output_type_of(op: str, type_: str) -> str:
    """Return the type that an op gives for this input type, both by the manifest's names."""
    element = RULES[op].result_for(_COMPLEX.get(type_, type_))
    return _SHORT.get(element, element if element in TYPES else type_)


def snake_case(op: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", op).lower()


@functools.cache
def template_for(op: str) -> bytes:
    """Write the template that applies one op to unranked tensors."""
    rule = RULES[op]
    types = ["tensor<*xi1>"] * rule.has_condition + ["tensor<*xelem_type>"] * (rule.arity - rule.has_condition)
    names = [f"%x{number}" for number in range(rule.arity)]
    parameters = ", ".join(f"{name}: {type_}" for name, type_ in zip(names, types, strict=True))
    return (
        f"func.func @{op}_platform_elem_type_output_type({parameters}) -> tensor<*xoutput_type>\n"
        "    attributes {tf_entry, llvm.emit_c_interface} {\n"
        f'  %y = "tf.{op}"({", ".join(names)}) : ({", ".join(types)}) -> tensor<*xoutput_type>\n'
        "  return %y : tensor<*xoutput_type>\n"
        "}\n"
    ).encode()


def fill(template: bytes, type_: str, output_type: str) -> bytes:
    """Replace a template's placeholders."""
    element = ELEMENTS[_COMPLEX.get(type_, type_)]
    # This is TensorFlow's order, in which each name with a leading underscore goes before the name that it contains.
    for word, value in (
        ("platform", "GPU"),
        ("_elem_type", f"_{TYPES[type_]}"),
        ("elem_type", element.name),
        ("_output_type", f"_{TYPES[output_type]}"),
        ("output_type", _COMPLEX.get(output_type, output_type)),
        ("scalar_type", element.stored_as if element.kind == "c" else element.name),
    ):
        template = template.replace(word.encode(), value.encode())
    return template


def locate_in_template(template: bytes, type_: str, output_type: str, line: int, column: int) -> tuple[int, int]:
    """Map a position in a filled template back to the template. Filling keeps lines but moves columns."""
    lines = template.removeprefix(codecs.BOM_UTF8).split(b"\n")
    # The slice is empty for a line past the end.
    text = b"".join(lines[line - 1 : line])[:_MAX_SEARCHED_COLUMNS]
    before = fill(text, type_, output_type)[: column - 1]
    # The template's column is at the end of the line's longest prefix that, once filled, is still a prefix of `before`.
    ends = (end for end in range(len(text), -1, -1) if before.startswith(fill(text[:end], type_, output_type)))
    return line, next(ends) + 1
