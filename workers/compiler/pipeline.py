"""Runs, times and dumps the stages for one source and all the shards that are made from it."""

import functools
import time
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cache.keys import digest_of
from workers.compiler.frontend.parse.canonical import canonical_digest, canonical_form
from workers.compiler.frontend.parse.formats import is_binary
from workers.compiler.frontend.parse.jax_convention import describe_dropped
from workers.compiler.frontend.parse.locations import located_by_callers
from workers.compiler.frontend.parse.platforms import binding_for
from workers.compiler.frontend.parse.stage import parse
from workers.compiler.frontend.parse.text import decode
from workers.compiler.host.stage import HostCode
from workers.compiler.ir.diagnostics import Diagnostic, blank_locations
from workers.compiler.stages import BIND, EMULATIONS, JIT, PARSE, PIPELINES, Stage
from workers.compiler.tools.errors import ToolError
from workers.spec.messages import (
    CANONICAL_FORM,
    READABLE_FORM,
    TOOLCHAIN_CHECK,
    CompileRequest,
    Failure,
    Outcome,
    SourceRequest,
)
from workers.spec.options import Options
from workers.spec.targets import TARGETS
from workers.spec.toolchain import toolchain_digest, toolchain_of

METADATA_FORMAT = 1
_REPORT = "This is a fault of the compiler. Please report it, with the source."

# Told which stage is starting and which compiles wait on it, so that a crash can be pinned on them.
Announce = Callable[[str, list[int]], None]


@dataclass(frozen=True, eq=False)
class _Step:
    """A stage with its settings and its input. Compiles that need the same work hold the same step."""

    stage: Stage
    settings: Hashable
    input: "_Step | None"
    compiles: list[int]


def run(request: SourceRequest, announce: Announce = lambda stage, compiles: None) -> list[Outcome]:
    if not request.compiles:
        announce(PARSE.name, [0])
        try:
            form = canonical_form(module := parse(request.source))
            dumps = {CANONICAL_FORM: form.decode(), READABLE_FORM: str(module)} if request.dump_stages else {}
            return [Outcome(ir_digest=digest_of(form), dumps=dumps)]
        except Exception as error:
            return [Outcome(failure=_failure(error, PARSE.name, request.source, parse))]
    build = _Build(request.source, len(request.compiles), announce)
    plans = [build.plan(number, wanted) for number, wanted in enumerate(request.compiles)]
    return [
        build.outcome(wanted, plan, request.dump_stages) for wanted, plan in zip(request.compiles, plans, strict=True)
    ]


def host_code(source: bytes, compiles: Sequence[CompileRequest]) -> list[HostCode]:
    """For the link step, of GPU compiles that have been built before. No device code is made."""
    build = _Build(source, len(compiles), lambda stage, compiles: None)
    return [build.needed(build.plan(number, wanted)["host"]) for number, wanted in enumerate(compiles)]


class _Build:
    def __init__(self, source: bytes, compile_count: int, announce: Announce) -> None:
        self._source = source
        self._parse = _Step(PARSE, None, None, list(range(compile_count)))
        self._announce = announce
        self._digest_of = functools.cache(canonical_digest)
        self._steps: dict[tuple[Stage, Hashable, _Step | None], _Step] = {}
        self._results: dict[_Step, Any] = {}
        self._seconds: dict[_Step, float] = {}

    def plan(self, number: int, wanted: CompileRequest) -> dict[str, _Step]:
        target = TARGETS[wanted.target]
        pipeline = JIT if wanted.options.is_jit else PIPELINES[target.kind]
        if wanted.options.emulates(target) and not wanted.options.is_jit:
            pipeline = (*pipeline, EMULATIONS[target.kind])
        stages = [(stage, stage.settings(target, wanted.options)) for stage in pipeline[1:]]
        parsed = self._result(step := self._parse)
        if not isinstance(parsed, Failure) and (binding := binding_for(parsed, target, wanted.options.entry)):
            stages.insert(0, (BIND, binding))
        plan = {PARSE.name: step}
        for stage, settings in stages:
            key = (stage, settings, plan[stage.after] if stage.after else step)
            plan[stage.name] = step = self._steps.setdefault(key, _Step(*key, compiles=[]))
            step.compiles.append(number)
        return plan

    def outcome(self, wanted: CompileRequest, plan: dict[str, _Step], dump: bool) -> Outcome:
        kind = TARGETS[wanted.target].kind
        if wanted.toolchain != toolchain_digest(kind):
            message = "the installed compiler is not the one that this build was keyed for"
            return Outcome(failure=Failure(kind="fault", stage=TOOLCHAIN_CHECK, message=message, hint="Restart it."))
        results: dict[str, Any] = {}
        dumps: dict[str, str] = {}
        for name, step in plan.items():
            results[name] = self._result(step)
            if isinstance(results[name], Failure):
                return Outcome(failure=results[name], dumps=dumps)
            if dump:
                dumps[f"{len(dumps):02}-{name}.{step.stage.suffix}"] = str(results[name])

        image, signature = results.get("device"), results["legalize"].signature
        metadata = {
            "format": METADATA_FORMAT,
            "target": wanted.target,
            "kind": kind,
            "host_triple": TARGETS[wanted.target].triple or wanted.options.host_triple,
            "signature": signature.describe() | describe_dropped(results["parse"], signature.name),
            "device_functions": image.functions if image else [],
            "ir": self._digest_of(results["parse"]),
            "options": wanted.options.keyed(TARGETS[wanted.target]),
            "toolchain": toolchain_of(kind),
            "workspace_bytes": None if wanted.options.is_jit else results["loops"].footprint.workspace_bytes,
        }
        artifacts = dict(image.artifacts if image else {})
        if emulation := results.get("emulation"):
            artifacts["emulation"] = emulation.library
            warp_size = Options().device_of(TARGETS[wanted.target]).warp_size
            metadata["emulation"] = {"warp_size": warp_size, "shared_memory": emulation.shared_memory}
        if wanted.options.is_jit:
            metadata["jit"] = results["jit"].describe()
        else:
            artifacts |= results["host"].artifacts
        if wanted.options.is_jit or wanted.options.widens_on(TARGETS[wanted.target]):
            artifacts["mlir"] = canonical_form(results["parse"])
        return Outcome(
            artifacts=artifacts,
            metadata=metadata,
            stage_seconds={name: round(self._seconds[step], 6) for name, step in plan.items()},
            dumps=dumps,
        )

    def needed(self, step: _Step) -> Any:
        """A step's result, after those that it depends on and no others."""
        if step.input:
            self.needed(step.input)
        return self._result(step)

    def _result(self, step: _Step) -> Any:
        if step not in self._results:
            self._announce(step.stage.name, step.compiles)
            started = time.perf_counter()
            try:
                self._results[step] = step.stage.run(
                    self._results[step.input] if step.input else self._source, step.settings
                )
            except Exception as error:
                self._results[step] = _failure(
                    error, step.stage.name, self._source, lambda source: _replay(step, source)
                )
            self._seconds[step] = time.perf_counter() - started
        return self._results[step]


def _replay(step: _Step, source: bytes) -> Any:
    return step.stage.run(_replay(step.input, source) if step.input else source, step.settings)


def _failure(error: Exception, stage: str, source: bytes, replay: Callable[[bytes], object]) -> Failure:
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, ToolError):
        return Failure(kind="fault", stage=stage, message=str(error), hint=_REPORT)
    if not isinstance(error, Diagnostic):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {str(error)[:1000]}"
        return Failure(kind="fault", stage=stage, message=message, hint=_REPORT)

    position, message = error.position, error.message
    if not position and stage != PARSE.name:
        try:
            replay(located_by_callers(parse(source)))
        except Diagnostic as again:
            position = again.position
    if position and not position.is_in_source:
        message += f" (from {position.file}:{position.line}:{position.column})"
        position = None
    if not position and b"loc(" in source and not is_binary(source):
        # The op carries a location of its own, which hides its place in this file.
        try:
            replay(blank_locations(decode(source)).encode())
        except Diagnostic as again:
            position, message = again.position, message.replace(error.message, again.message)
    line, column = (position.line, position.column) if position else (None, None)
    return Failure(kind="diagnostic", stage=stage, message=message, hint=error.hint, line=line, column=column)
