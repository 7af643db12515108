"""The compiler of Triton's IR: the text that its front end made goes in, and a cubin or an hsaco comes out.

The stages are the back end's own, in the order in which `triton.compile` runs them, so the bytes are the same:

    parse -> ttir -> ttgir -> llvm -> ptx -> cubin          on NVIDIA
    parse -> ttir -> ttgir -> llvm -> device -> hsaco       on AMD
"""

import contextlib
import errno
import functools
import io
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from workers.compiler.tools.elf import check_whole
from workers.languages.triton.errors import as_code_errors, checking_code_generation, places_of_assembly
from workers.languages.triton.functions import describe, launch_refusal
from workers.languages.triton.library import GPUTarget, Language, confined, ir, knobs, make_backend
from workers.languages.triton.literals import with_older_literals
from workers.languages.unit import CodeError, DeviceCode, Unit
from workers.spec.languages.language import SourceError
from workers.spec.languages.triton import IR_FILE, Triton, stamps_files, triton_target

# Each of Triton's stages has this name here, and its dump has this suffix.
_STAGES = {
    "ttir": ("ttir", "mlir"),
    "ttgir": ("ttgir", "mlir"),
    "llir": ("llvm", "ll"),
    "ptx": ("ptx", "ptx"),
    "cubin": ("cubin", "txt"),
    "amdgcn": ("device", "s"),
    "hsaco": ("hsaco", "txt"),
}
_FILE_DIRECTIVE = re.compile(r'(?<![\w$])\.file\b(?:[ \t]+\d+[ \t]+"(?P<path>(?:[^"\\\n]|\\.)*)"$)?', re.MULTILINE)
_NOT_ASCII = re.compile(r"\\[23][0-7]{2}")


def compile_triton(unit: Unit[Triton]) -> DeviceCode:
    if IR_FILE not in unit.files:
        raise CodeError(SourceError(message=f"the shard lacks {IR_FILE}", hint="`farm build` makes it from Python."))
    settings, printed = unit.settings, io.StringIO()
    backend = make_backend(GPUTarget(*triton_target(unit.target)))
    knobs.compilation.disable_line_info = not settings.has_line_info
    with confined(), contextlib.redirect_stdout(printed), as_code_errors():
        options = backend.parse_options({"enable_fp_fusion": True, **settings.backend_options})
        stages: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
        backend.add_stages(stages, options, Language.TRITON)
        # A module does not keep its context alive.
        context = ir.context()
        module = unit.stage("parse", "mlir", lambda: _parse(unit.files[IR_FILE], context, backend))
        facts, made = dict(vars(options)), {}
        assembly = places_of_assembly(module) if b"inline_asm" in unit.files[IR_FILE] else []

        def show(value: object) -> str:
            return f"{len(value):,} bytes\n{printed.getvalue()}" if isinstance(value, bytes) else str(value)

        for name, run in stages.items():
            if name == "cubin" and stamps_files(unit.target):
                module = _with_stamps(module, settings.file_stamps)
            # The stages after MLIR take text.
            with checking_code_generation(assembly) if isinstance(module, str) else contextlib.nullcontext():
                made[name] = module = unit.stage(*_STAGES[name], functools.partial(run, module, facts), show)
    check_whole(module, "Triton")
    function = describe(unit, facts, module, made.get("ptx"), printed.getvalue())
    # The client adds what it knows to these, to make the entry of Triton's own cache.
    found = {name: value for name, value in facts.items() if name not in vars(options) or name == "num_warps"}
    metadata = {"triton": json.loads(json.dumps(found, default=vars)), **_tuning(unit)}
    if refusal := launch_refusal(unit, facts, function):
        metadata["launch_refusal"] = refusal
    emulated = (made.get("ptx") or with_older_literals(made["llir"])) if unit.options.emulate else ""
    return DeviceCode(module, (function,), emulated, repeats_stores=True, metadata=metadata)


def _parse(text: bytes, context: Any, backend: Any) -> Any:
    ir.load_dialects(context)
    backend.load_dialects(context)
    # An op without a location gets this path as its own, so the path must be the same on every worker.
    Path(IR_FILE).write_bytes(text)
    module = ir.parse_mlir_module(IR_FILE, context)
    module.context = context
    return module


def _with_stamps(ptx: str, stamps: Mapping[str, tuple[int, int]]) -> str:
    """Give each file in the PTX a time and a size. Without them, or for zeros, the assembler asks the worker's disk."""

    def stamped(directive: re.Match[str]) -> str:
        if directive["path"] is None:
            raise CodeError(SourceError(message="inline assembly may not have a `.file` directive"))
        if _NOT_ASCII.search(directive["path"]):
            # The assembler takes LLVM's escapes literally, so under Triton it finds no such file and writes zeros.
            if os.path.lexists(directive["path"]):
                raise FileExistsError(errno.EEXIST, "the assembler must not see this file", directive["path"])
            return directive[0]
        seconds, size = stamps.get(directive["path"], (1, 1))
        return f"{directive[0]}, {seconds}, {size}"

    return _FILE_DIRECTIVE.sub(stamped, ptx)


def _tuning(unit: Unit[Triton]) -> dict[str, Any]:
    names = [name for name, _ in unit.options.tuning]
    applied = [name for name in names if unit.settings.is_tuned and name == unit.settings.function]
    return {"tuning": {"applied": applied, "stale": [name for name in names if name not in applied]}} if names else {}
