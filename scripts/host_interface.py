"""Copies the host interface into the files that cannot import it: `python -m scripts.host_interface`.

Run it after a change to `workers/compiler/ir/host_interface.py` or `workers/linking/kernel_record.py`, and commit what
it writes. That is all of farm/runtime/abi.py, the marked parts of farm.h and interface.h, and the listing in
docs/artifacts.md. The runtime and the C files ship without the compiler, which is why they hold copies.
"""

import re
import textwrap
from pathlib import Path

from workers.compiler.ir import host_interface as interface
from workers.compiler.ir.c_structs import Field, Struct
from workers.linking import kernel_record

ROOT = Path(__file__).parent.parent
_COMMAND = "python -m scripts.host_interface"
_WIDTH = 120
_CONSTANTS = {
    "VERSION": interface.VERSION,
    "MAX_RANK": interface.MAX_RANK,
    "ALIGNMENT": interface.ALIGNMENT,
    "WORKSPACE_GRANULE": interface.WORKSPACE_GRANULE,
    **{each.name: each.value for each in (*interface.ErrorCode, *interface.CopyDirection)},
}
# farm.c deals with TOO_LARGE itself, so its users never see that code.
_PUBLIC_CODES = [code for code in interface.ErrorCode if code is not interface.ErrorCode.TOO_LARGE]
# Any other pointer is a c_void_p.
_CTYPES = {"void": "None", "int32_t": "c_int32", "int64_t": "c_int64", "const char *": "c_char_p"}


def up_to_date_files() -> dict[Path, str]:
    """Return what each file that holds a copy should contain."""
    header, source = ROOT / "farm/linking/c/farm.h", ROOT / "farm/linking/c/interface.h"
    manual = ROOT / "docs/artifacts.md"
    codes = "".join(f"  FARM_{code.name} = {code.value},\n" for code in _PUBLIC_CODES)
    return {
        ROOT / "farm/runtime/abi.py": _python_module(),
        header: _with_parts(header, codes=codes, tensor=_c_struct(interface.TENSOR)),
        source: _with_parts(source, interface=_c_interface(), record=_c_kernel_record()),
        manual: _replace_between(manual.read_text("utf-8"), r"```c\n", "```", _c_listing()),
    }


def _with_parts(path: Path, **parts: str) -> str:
    """Return a C file with new text between each part's `BEGIN GENERATED NAME` and `END GENERATED` comments."""
    text = path.read_text("utf-8")
    for name, part in parts.items():
        text = _replace_between(text, rf"/\* BEGIN GENERATED {name}\b[^\n]*\n", r" */\* END GENERATED", part)
    return text


def _replace_between(text: str, start: str, end: str, new: str) -> str:
    (match,) = re.finditer(rf"(?s){start}(.*?){end}", text)
    return text[: match.start(1)] + new + text[match.end(1) :]


def _c_comment(text: str, indent: str = "") -> str:
    lines = textwrap.wrap(text, _WIDTH - len(" */"), initial_indent=f"{indent}/* ", subsequent_indent=f"{indent} * ")
    return "\n".join(lines) + " */\n" if lines else ""


def _c_declaration(declaration: str, indent: str = "") -> str:
    """Return it with its semicolon, broken between parameters if it is too long for a line."""
    unbreakable = re.sub(r"(?<!,) ", "\0", f"{declaration};")
    lines = textwrap.wrap(unbreakable, _WIDTH, initial_indent=indent, subsequent_indent=indent + "    ")
    return "\n".join(lines).replace("\0", " ") + "\n"


def _c_fields(struct: Struct) -> str:
    return "".join(_c_comment(field.comment, "  ") + _c_declaration(field.declaration, "  ") for field in struct.fields)


def _c_struct(struct: Struct) -> str:
    return f"{_c_comment(struct.comment)}typedef struct {{\n{_c_fields(struct)}}} {struct.name};\n"


def _c_enum(values: dict[str, int]) -> str:
    return "enum {\n" + "".join(f"  {name} = {value},\n" for name, value in values.items()) + "};\n"


def _c_entry() -> str:
    comment = _c_comment("Host code exports its entry under the signature's `symbol`, such as farm_main_run.")
    return comment + _c_declaration(f"typedef {interface.ENTRY}")


def _c_listing() -> str:
    return "\n".join(["#include <stdint.h>\n", *map(_c_struct, interface.STRUCTS), _c_entry()])


def _c_interface() -> str:
    """Return what farm.c needs beyond what farm.h declares. Its constants have a prefix, to clash with no macro."""
    public = {code.name for code in _PUBLIC_CODES}
    constants = _c_enum({f"ABI_{name}": value for name, value in _CONSTANTS.items() if name not in public})
    return "\n".join([constants, _c_struct(interface.GEOMETRY), _c_struct(interface.RUNTIME), _c_entry()])


def _c_kernel_record() -> str:
    versions = ("FIRST_VERSION", "SHARED_MEMORY_VERSION", "WEIGHTS_VERSION", "LATEST_VERSION")
    return "\n".join(
        [
            f'#define KERNEL_MAGIC "{kernel_record.MAGIC.decode()}"\n',
            _c_enum({f"KERNEL_{name}": getattr(kernel_record, name) for name in versions}),
            _c_struct(kernel_record.TENSOR_INFO),
            _c_struct(kernel_record.VARIANT),
            _c_struct(kernel_record.WEIGHT_INFO),
            # farm.h has the typedef.
            f"struct {kernel_record.KERNEL.name} {{\n{_c_fields(kernel_record.KERNEL)}}};\n",
        ]
    )


def _python_module() -> str:
    prototypes = [
        f"{_prototype_name(field)} = {_prototype(field)}" for field in interface.RUNTIME.fields if field.is_function
    ]
    lines = [
        '"""The interface between host code and its runtime, for ctypes. docs/artifacts.md gives it in C.\n',
        f"`{_COMMAND}` writes this file from workers/compiler/ir/host_interface.py. Do not edit it.",
        '"""\n',
        "from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int32, c_int64, c_void_p\n",
        *(f"{name} = {value}" for name, value in _CONSTANTS.items()),
        "",
        *prototypes,
    ]
    for struct in interface.STRUCTS:
        lines += ["\n", f"class {struct.name.removeprefix('Farm')}(Structure):", "    _fields_ = ("]
        lines += [f'        ("{field.name}", {_field_ctype(field)}),' for field in struct.fields]
        lines.append("    )")
    return "\n".join(lines) + "\n"


def _prototype_name(field: Field) -> str:
    return field.name.title().replace("_", "")


def _prototype(field: Field) -> str:
    result, parameters = field.declaration.removesuffix(")").split(f"(*{field.name})(")
    types = ["POINTER(c_int64)" if each.endswith("]") else _declared_ctype(each) for each in parameters.split(", ")]
    return f"CFUNCTYPE({', '.join([_ctype(result), *types])})"


def _field_ctype(field: Field) -> str:
    if field.is_function:
        return _prototype_name(field)
    element = _declared_ctype(field.declaration.partition("[")[0])
    return f"{element} * {field.words}" if field.words > 1 else element


def _declared_ctype(declaration: str) -> str:
    """Return the ctypes type for a type with a name behind it, such as `void *data`."""
    return _ctype(re.sub(r"\w+$", "", declaration))


def _ctype(c_type: str) -> str:
    c_type = c_type.strip()
    return _CTYPES.get(c_type, "c_void_p") if c_type.endswith("*") else _CTYPES[c_type]


if __name__ == "__main__":
    for path, text in up_to_date_files().items():
        if path.read_text("utf-8") != text:
            path.write_text(text, "utf-8")
            print(f"Wrote {path.relative_to(ROOT)}")
