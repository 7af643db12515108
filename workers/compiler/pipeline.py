"""The compiler's entry: one source and its targets go in, and each target's artifacts and metadata come out.

A target goes through the common stages, then its backend's, then the host stage:

    parse  legalize  specialize  linalg  loops    schedule  gpu  lowlevel  amend  llvm  ptx  device    host

The middle group is NVIDIA's. AMD and the simulator have no `ptx`, and a CPU has the one stage `cpu` in its place.
A source that was exported for several platforms gets a `bind` stage after `parse`. A JIT kernel goes from `legalize`
to a `jit` stage and stops there. Otherwise, with the option `emulate`, the backend's emulation stage comes last.
"""

import functools
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from cache.keys import digest_of
from workers.compiler.failures import PARSE_STAGE, failure_of
from workers.compiler.frontend.graph.settings import specialize_settings
from workers.compiler.frontend.jit import find_needs
from workers.compiler.frontend.legalize.stage import legalize, legalize_settings
from workers.compiler.frontend.parse.canonical import canonical_digest, canonical_form
from workers.compiler.frontend.parse.jax_convention import describe_dropped
from workers.compiler.frontend.parse.platforms import bind_platform, binding_for
from workers.compiler.frontend.parse.stage import parse
from workers.compiler.frontend.to_linalg import to_linalg
from workers.compiler.fusion.stage import specialize
from workers.compiler.host.stage import HostCode, HostSettings, host_for_cpu, host_for_device
from workers.compiler.ir.signature import MAX_ELEMENTS
from workers.compiler.memory.stage import to_loops
from workers.compiler.runner import Announce, Result, Runner, Step
from workers.compiler.schedules.gpu.target import MAX_ELEMENTS_32_BIT
from workers.compiler.stages import Input, Stage
from workers.spec.backends import BACKENDS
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
from workers.spec.targets import TARGETS, Target
from workers.spec.toolchain import toolchain_of

__all__ = ["COMMON_STAGES", "Announce", "host_code", "run"]

METADATA_FORMAT = 1


def _host_settings(target: Target, options: Options) -> HostSettings:
    limit = MAX_ELEMENTS if options.index_64bit or target.cpu else MAX_ELEMENTS_32_BIT
    return HostSettings(options.host_triple, limit, options.embed_memref_prints, options.widens_on(target))


_PARSE = Stage(PARSE_STAGE, parse)
# This follows `parse` only if the source was exported for several platforms. Its settings come from that source.
_BIND = Stage("bind", bind_platform)
_LEGALIZE = Stage("legalize", legalize, legalize_settings)
COMMON_STAGES = (
    _PARSE,
    _LEGALIZE,
    Stage("specialize", specialize, specialize_settings),
    Stage("linalg", to_linalg),
    Stage("loops", to_loops),
)
_JIT_STAGES = (_PARSE, _LEGALIZE, Stage("jit", find_needs, suffix="txt"))
# Host code takes only the grids from the schedules, so all GPUs whose grids agree share it.
_HOST_INPUTS = (Input("loops"), Input("schedule", pick=lambda plan: plan.grids))
_HOST_FOR_DEVICE = Stage("host", host_for_device, _host_settings, inputs=_HOST_INPUTS, suffix="ll")
_HOST_FOR_CPU = Stage("host", host_for_cpu, _host_settings, suffix="ll")
# These are loaded now, so that the fork server pays for the imports once, and not each compile process.
_BACKEND_STAGES: dict[str, tuple[Stage, ...]] = {
    name: pkgutil.resolve_name(name) for name in (backend.stages for backend in BACKENDS.values())
}


def run(request: SourceRequest, announce: Announce = lambda stage, compiles: None) -> list[Outcome]:
    """Return an outcome for each compile. A request with none gets a single one, with the source's digest.

    A compile that was keyed for another toolchain than the installed one is refused, and the others still run.
    """
    if not request.compiles:
        announce(PARSE_STAGE, [0])
        return [_canonicalize(request.source, request.dump_stages)]
    runner = Runner(request.source, announce)
    plans = _plans(runner, request.compiles)
    # `CompileRequest.of` fills in the installed toolchain's digest, so this compares that with the request's.
    accepted = [each == CompileRequest.of(each.target, each.options) for each in request.compiles]
    built = runner.run([plan if is_accepted else [] for plan, is_accepted in zip(plans, accepted, strict=True)])
    outcomes = _Outcomes(request.dump_stages)
    return [
        outcomes.of(each, results) if is_accepted else _refusal()
        for each, results, is_accepted in zip(request.compiles, built, accepted, strict=True)
    ]


def host_code(source: bytes, compiles: Sequence[CompileRequest]) -> list[HostCode]:
    """Make the host code again, for the link step, of GPU targets that have been built. No device code is made."""
    runner = Runner(source, lambda stage, compiles: None)
    built = runner.run([_needed_for("host", plan) for plan in _plans(runner, compiles)])
    return [results["host"].value for results in built]


def _stages(target: Target, options: Options) -> tuple[Stage, ...]:
    if options.is_jit:
        return _JIT_STAGES
    backend = target.backend
    stages = (*COMMON_STAGES, *_BACKEND_STAGES[backend.stages], _HOST_FOR_CPU if target.cpu else _HOST_FOR_DEVICE)
    return (*stages, pkgutil.resolve_name(backend.emulation)) if options.emulate and backend.emulation else stages


def _plans(runner: Runner, compiles: Sequence[CompileRequest]) -> list[list[Step]]:
    """List the steps of each compile. This parses the source, since that decides whether there is a `bind` stage."""
    module = runner.run([[Step(_PARSE)]] * len(compiles))[0][PARSE_STAGE].value
    plans = []
    for each in compiles:
        target, plan = TARGETS[each.target], [Step(_PARSE)]
        options = each.options.for_target(target)
        if not isinstance(module, Failure) and (binding := binding_for(module, target, options.entry)):
            plan.append(Step(_BIND, binding, (Input(PARSE_STAGE),)))
        # The first stage is `parse`, which the plan has already.
        for stage in _stages(target, options)[1:]:
            settings = stage.settings(target, options) if stage.settings else None
            plan.append(Step(stage, settings, stage.inputs or (Input(plan[-1].stage.name),)))
        plans.append(plan)
    return plans


def _needed_for(name: str, plan: Sequence[Step]) -> list[Step]:
    """Cut a plan down to one stage and those that it depends on."""
    needed = {name}
    for step in reversed(plan):
        if step.stage.name in needed:
            needed.update(each.stage for each in step.inputs)
    return [step for step in plan if step.stage.name in needed]


def _canonicalize(source: bytes, dump: bool) -> Outcome:
    try:
        form = canonical_form(module := parse(source))
        dumps = {CANONICAL_FORM: form.decode(), READABLE_FORM: str(module)} if dump else {}
        return Outcome(ir_digest=digest_of(form), dumps=dumps)
    except Exception as error:
        return Outcome(failure=failure_of(error, PARSE_STAGE, source, parse))


def _refusal() -> Outcome:
    message = "the installed compiler is not the one that this build was keyed for"
    return Outcome(failure=Failure(kind="fault", stage=TOOLCHAIN_CHECK, message=message, hint="Restart it."))


class _Outcomes:
    """Gathers the results of each compile's stages into its outcome."""

    def __init__(self, dump: bool) -> None:
        self._dump = dump
        # All compiles have one parsed module, and its digest costs as much as printing it.
        self._canonical_digest = functools.cache(canonical_digest)

    def of(self, request: CompileRequest, results: Mapping[str, Result]) -> Outcome:
        dumps: dict[str, str] = {}
        for name, result in results.items():
            if isinstance(result.value, Failure):
                return Outcome(failure=result.value, dumps=dumps)
            if self._dump:
                dumps[f"{len(dumps):02}-{name}.{result.step.stage.suffix}"] = str(result.value)
        target = TARGETS[request.target]
        options = request.options.for_target(target)
        values = {name: each.value for name, each in results.items()}
        return Outcome(
            artifacts=_artifacts(target, options, values),
            metadata=_metadata(target, options, values, self._canonical_digest(values[PARSE_STAGE])),
            stage_seconds={name: round(result.seconds, 6) for name, result in results.items()},
            dumps=dumps,
        )


def _artifacts(target: Target, options: Options, results: Mapping[str, Any]) -> dict[str, bytes]:
    artifacts: dict[str, bytes] = {}
    if "device" in results:
        artifacts |= results["device"].artifacts
    if "emulation" in results:
        artifacts["emulation"] = results["emulation"].library
    if "host" in results:
        artifacts |= results["host"].artifacts
    # A kernel that may be compiled again when it is called carries its source.
    if options.is_jit or options.widens_on(target):
        artifacts["mlir"] = canonical_form(results[PARSE_STAGE])
    return artifacts


def _metadata(target: Target, options: Options, results: Mapping[str, Any], ir_digest: str) -> dict[str, Any]:
    """Describe a build as metadata.json does. Equal keys must give equal metadata."""
    signature = results["legalize"].signature
    metadata = {
        "format": METADATA_FORMAT,
        "target": target.name,
        "kind": target.backend.kind,
        "host_triple": options.host_triple,
        "signature": signature.describe() | describe_dropped(results[PARSE_STAGE], signature.name),
        "device_functions": results["device"].functions if "device" in results else [],
        "ir": ir_digest,
        "options": options.keyed(target),
        "toolchain": toolchain_of(target, emulated=options.emulate),
        "workspace_bytes": None if options.is_jit else results["loops"].footprint.workspace_bytes,
    }
    if "emulation" in results:
        warp_size = options.hardware_of(target).warp_size
        metadata["emulation"] = {"warp_size": warp_size, "shared_memory": results["emulation"].shared_memory}
    if "jit" in results:
        metadata["jit"] = results["jit"].describe()
    return metadata
