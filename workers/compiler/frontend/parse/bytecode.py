"""Reads MLIR bytecode, and the portable artifacts of StableHLO, which are bytecode in a versioned dialect."""

import re
from typing import Any

from jaxlib.mlir._mlir_libs import _stablehlo

from workers.compiler.frontend.parse.formats import BYTECODE_MAGIC
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op
from workers.compiler.ir.diagnostics import Diagnostic

# The format's version, then the name of what wrote the file.
_PORTABLE_HEADER = re.compile(re.escape(BYTECODE_MAGIC) + rb".StableHLO_v(\d{1,9}\.\d{1,9}\.\d{1,9})\0", re.DOTALL)


def read_bytecode(source: bytes) -> Op:
    if header := _PORTABLE_HEADER.match(source):
        return _read_portable(source, header[1].decode())
    try:
        return front.copy_of(front.ir.Module.parse(source, front.context).operation)
    except (front.ir.MLIRError, UnicodeDecodeError) as error:
        reasons = [_message(each) for each in getattr(error, "error_diagnostics", ())]
        hint = "It is damaged, or from another version of MLIR. Text and portable artifacts outlast versions."
        raise Diagnostic(": ".join(["the MLIR bytecode cannot be read", *reasons[:1]]), hint) from None


def _read_portable(source: bytes, version: str) -> Op:
    reasons: list[str] = []

    def note(diagnostic: Any) -> bool:
        reasons.append(_message(diagnostic))
        return True

    try:
        with front.context.attach_diagnostic_handler(note):
            module = front.copy_of(_stablehlo.deserialize_portable_artifact(front.context, source).operation)
            module.verify()
    except (ValueError, front.ir.MLIRError):
        current = _stablehlo.get_current_version()
        is_newer = _stablehlo.get_smaller_version(version, current) != version
        hint = f"Serialize it for StableHLO {current} or earlier." if is_newer else "It is damaged: write it again."
        message = f"the portable artifact of StableHLO {version} cannot be read"
        raise Diagnostic(": ".join([message, *reasons[:1]]), hint) from None
    return module


def _message(diagnostic: Any) -> str:
    try:
        return str(diagnostic.message)
    except UnicodeDecodeError:
        return "a name in it is not text"
