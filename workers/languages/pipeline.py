"""Builds a source in another language than MLIR: a `SourceRequest` goes in, and each compile's `Outcome` comes out.

This checks the tools, calls the language's compiler, adds the stage `emulation` if it is wanted, and writes the
metadata. One compile's failure leaves the others alone.
"""

import dataclasses
import json
import pkgutil
from typing import Any

from cache.keys import digest_of
from workers.compiler.failures import failure_of
from workers.compiler.outcomes import emulation_metadata, target_metadata
from workers.compiler.runner import Announce
from workers.languages.unit import CodeError, DeviceCode, Unit
from workers.spec.messages import LANGUAGE_CHECK, CompileRequest, Failure, Outcome, SourceRequest, language_refusal
from workers.spec.targets import TARGETS


def run(request: SourceRequest, announce: Announce) -> list[Outcome]:
    return [_outcome(request, number, announce) for number in range(len(request.compiles))]


def _outcome(request: SourceRequest, number: int, announce: Announce) -> Outcome:
    wanted = request.compiles[number]
    target = TARGETS[wanted.target]
    options = wanted.options.for_target(target)
    language = options.language
    assert language
    if refusal := language_refusal(language, target, "the worker") or _mismatch(wanted, request):
        return Outcome(failure=refusal)
    files = {path: request.files[digest] for path, digest in language.files.items()}
    unit = Unit(
        request.source, files, language, target, options, lambda stage: announce(stage, [number]), request.dump_stages
    )
    try:
        unit.announce(language.name)
        artifacts, metadata = _contents(unit, wanted, pkgutil.resolve_name(language.compiler)(unit))
    except Exception as error:
        stage = next(reversed(unit.stage_seconds), language.name)
        failure = Failure.of(error.error, stage) if isinstance(error, CodeError) else failure_of(error, stage)
        return Outcome(failure=failure, dumps=unit.dumps)
    return Outcome(artifacts=artifacts, metadata=metadata, stage_seconds=unit.stage_seconds, dumps=unit.dumps)


def _mismatch(wanted: CompileRequest, request: SourceRequest) -> Failure | None:
    """Refuse a compile whose key was made for another version of the language's tools, or whose files did not come."""
    language = wanted.options.language
    assert language
    if wanted != CompileRequest.of(wanted.target, wanted.options):
        message = f"the worker has other tools for {language.title} than this build was keyed for"
        hint = f"Install the server's versions of {', '.join(language.packages)} on it, and restart it."
        return Failure(kind="fault", stage=LANGUAGE_CHECK, message=message, hint=hint)
    if lost := [path for path, digest in language.files.items() if digest not in request.files]:
        message = f"the file '{lost[0]}' is not in the cache"
        return Failure(kind="fault", stage=LANGUAGE_CHECK, message=message, hint="Submit it again.")
    return None


def _contents(unit: Unit[Any], wanted: CompileRequest, code: DeviceCode) -> tuple[dict[str, bytes], dict[str, Any]]:
    artifacts = {unit.target.backend.kind: code.image, **code.artifacts}
    # The round trip turns tuples into lists, as they will be when the entry is read back.
    functions = json.loads(json.dumps([dataclasses.asdict(each) for each in code.functions]))
    own = {"language": unit.settings.name, "ir": digest_of(unit.source), "device_functions": functions}
    metadata = {**code.metadata, **target_metadata(wanted), **own}
    if unit.options.emulate:
        emulated = unit.stage("emulation", "ll", lambda: _emulate(unit, code))
        artifacts["emulation"] = emulated.library
        metadata["emulation"] = emulation_metadata(wanted, emulated.shared_memory)
    return artifacts, metadata


def _emulate(unit: Unit[Any], code: DeviceCode) -> Any:
    # This is imported here, so that a build which does not emulate does not pay for the tables of instructions.
    from workers.compiler.backends.emulation.stage import emulate_amdgpu, emulate_ptx

    target, triple = unit.target, unit.options.host_triple
    if target.backend.vendor == "NVIDIA":
        return emulate_ptx(code.emulated_code, triple, repeats_stores=code.repeats_stores)
    lanes = unit.options.hardware_of(target).warp_size
    return emulate_amdgpu(code.emulated_code, target.processor, lanes, triple, repeats_stores=code.repeats_stores)
