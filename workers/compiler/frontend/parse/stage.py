"""The parse stage, and the canonical form that keys are made from."""

import re
from typing import Any

from cache.keys import digest_of
from workers.compiler.frontend.parse.bytecode import read_bytecode
from workers.compiler.frontend.parse.formats import is_binary, is_bytecode, is_jax_export
from workers.compiler.frontend.parse.jax_convention import Convention
from workers.compiler.frontend.parse.jax_export import read_export
from workers.compiler.frontend.parse.legacy_mhlo import parse_text
from workers.compiler.frontend.parse.shardings import drop_shardings, require_one_device
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, definitions_in
from workers.compiler.ir.diagnostics import Diagnostic, position_in_source

# A comment, or a string with what shows it to be the name of a symbol, of a custom call's target or of an op.
_QUOTED = (
    r'//.*|(?P<before>@|\b(?:sym_name|call_target_name)\s*=\s*)?"(?P<name>(?:[^"\\\n]++|\\.)*+)"?'
    r"(?P<operands>\s*\(\s*[%)])?"
)


def may_hold_resources(source: bytes) -> bool:
    """A context renames a resource that it has seen before, so a process that met one must not parse again."""
    return is_binary(source) or b"_resource" in source


def decode(source: bytes) -> str:
    try:
        return source.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        at = position_in_source(before.count(b"\n") + 1, len(before.rpartition(b"\n")[2]) + 1)
        raise Diagnostic("the source is not UTF-8 text", "Save it as UTF-8.", at) from None


def parse(source: bytes) -> Op:
    module = _read(source)
    if "sym_name" in module.attributes:
        del module.attributes["sym_name"]
    drop_shardings(module, source)
    _drop_empty_attributes(module)
    Convention.of(module).check(module)
    return module


def _drop_empty_attributes(module: Op) -> None:
    """Bytecode keeps a list of empty dictionaries where text has nothing, and the two should share a key."""
    for function in definitions_in(module, "func.func"):
        for side in ("arg_attrs", "res_attrs"):
            if side in function.attributes and not any(map(len, function.attributes[side])):
                del function.attributes[side]


def _read(source: bytes) -> Op:
    if is_bytecode(source):
        return read_bytecode(source)
    if is_jax_export(source):
        export = read_export(source)
        require_one_device(export.devices, "the exported function")
        export.convention.write(module := read_bytecode(export.module), front.ir)
        export.convention.check(module)
        return module
    text = decode(source)
    _check_names(text)
    try:
        return parse_text(text)
    except front.ir.MLIRError as error:
        raise _syntax_error(error, text) from None


def _check_names(text: str) -> None:
    """MLIR lets a quoted name hold any bytes, and its bindings abort on one that is not UTF-8."""
    if not re.search(r"\\[89a-fA-F][0-9a-fA-F]", text):
        return
    for token in re.finditer(_QUOTED, text):
        if token["name"] and (token["before"] or token["operands"]):
            try:
                re.sub(rb"\\(?:([0-9a-fA-F]{2})|.)", _unescaped, token["name"].encode()).decode()
            except UnicodeDecodeError:
                start = token.start("name") - 1
                at = position_in_source(text.count("\n", 0, start) + 1, start - text.rfind("\n", 0, start))
                raise Diagnostic(f'the name "{token["name"]}" is not UTF-8 text', "Correct its escapes.", at) from None


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return bytes.fromhex(escape[1].decode()) if escape[1] else b"?"


def canonical_form(module: Op) -> bytes:
    """The printer drops comments, white space and locations, and numbers the values afresh."""
    form: bytes = module.get_asm(binary=True, print_generic_op_form=True)
    return form


def canonical_digest(module: Op) -> str:
    return digest_of(canonical_form(module))


def _syntax_error(error: Any, text: str) -> Diagnostic:
    if not error.error_diagnostics:
        return Diagnostic("the source is not MLIR", "Give MLIR text or bytecode.")
    first = error.error_diagnostics[0]
    if "!quant." in first.message:
        # jaxlib lacks their dialect, so no op accepts them, and the module is not there to be searched.
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if "!quant." in line]
        ops = [f"'{op[1]}' (line {number})" for number, line in lines if (op := re.search(r'= "?(\w+\.\w+)', line))]
        message = ": ".join(filter(None, ["quantized types are not supported", ", ".join(ops[:20])]))
        return Diagnostic(message, "Dequantize with integer and float ops.", first.location)
    return Diagnostic(first.message, _advice(first.message, text), first.location)


def _advice(message: str, text: str) -> str:
    if re.search(r"^\s*(builtin\.)?func\s+(private\s+|public\s+)?@", text, re.MULTILINE):
        return "`func` and `builtin.func` are spellings from before 2022: write `func.func`."
    if re.search(r"\b(elem_type|output_type)\b|x(elem|output)_type", text):
        return "This is a template: name it `*.mlir.tmpl` and give its `types` in a manifest."
    if "custom op 'tf." in message:
        return 'Write TensorFlow ops in the generic form: "tf.Abs"(%x) : (tensor<*xf32>) -> tensor<*xf32>.'
    if "must be ranked tensor" in message and "tensor<*" in message:
        return "StableHLO and MHLO ops need a rank: give one, or use the CHLO or TensorFlow op."
    return "Correct the MLIR at this place."
