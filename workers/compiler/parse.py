"""The parse stage, and the canonical form that keys are made from."""

import re
from typing import Any

from cache.keys import digest_of
from workers.compiler.contexts import front
from workers.compiler.diagnostics import Diagnostic, position_in_source
from workers.compiler.ir import Op

_BYTECODE_MAGIC = b"ML\xefR"


def is_bytecode(source: bytes) -> bool:
    return source.startswith(_BYTECODE_MAGIC)


def may_hold_resources(source: bytes) -> bool:
    """A context renames a resource that it has seen before, so a process that met one must not parse again."""
    return is_bytecode(source) or b"_resource" in source


def decode(source: bytes) -> str:
    try:
        return source.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        at = position_in_source(before.count(b"\n") + 1, len(before.rpartition(b"\n")[2]) + 1)
        raise Diagnostic("the source is not UTF-8 text", "Save it as UTF-8.", at) from None


def parse(source: bytes) -> Op:
    text = source if is_bytecode(source) else decode(source)
    try:
        module = front.copy_of(front.ir.Module.parse(text, front.context).operation)
    except front.ir.MLIRError as error:
        raise _syntax_error(error, text if isinstance(text, str) else "") from None
    if "sym_name" in module.attributes:
        del module.attributes["sym_name"]
    return module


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
