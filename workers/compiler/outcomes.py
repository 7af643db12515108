"""Gathers the results of a target's stages into an `Outcome`: its artifacts, its metadata, its times and its dumps."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from workers.compiler.failures import PARSE_STAGE, failure_of
from workers.compiler.frontend.parse.jax_convention import describe_convention
from workers.compiler.frontend.parse.stage import Parsed
from workers.compiler.frontend.result_sizes import describe_result_sizes
from workers.compiler.runner import Result
from workers.spec.messages import CompileRequest, Failure, Outcome
from workers.spec.targets import TARGETS
from workers.spec.toolchain import toolchain_of

METADATA_FORMAT = 1
# These are the values that a target's stages returned, by the stages' names.
Values = Mapping[str, Any]
Contents = tuple[dict[str, bytes], dict[str, Any]]


def outcome_of(results: Mapping[str, Result], contents: Callable[[Values], Contents], *, dumps: bool) -> Outcome:
    """Return the first failure among the results, or else the artifacts and the metadata that `contents` gives."""
    dumped: dict[str, str] = {}
    for name, result in results.items():
        if isinstance(result.value, Failure):
            return Outcome(failure=result.value, dumps=dumped)
        if dumps:
            dumped[f"{len(dumped):02}-{name}.{result.step.stage.suffix}"] = str(result.value)
    try:
        artifacts, metadata = contents({name: each.value for name, each in results.items()})
    except Exception as error:
        # An emulation's library is linked only now.
        return Outcome(failure=failure_of(error, list(results)[-1]), dumps=dumped)
    seconds = {name: round(result.seconds, 6) for name, result in results.items()}
    return Outcome(artifacts=artifacts, metadata=metadata, stage_seconds=seconds, dumps=dumped)


def whole_contents(request: CompileRequest, values: Values) -> Contents:
    """Return what a program that is not cut has been built into."""
    artifacts: dict[str, bytes] = {}
    metadata = program_metadata(values) | target_metadata(request) | candidates_metadata(values)
    if "device" in values:
        artifacts |= values["device"].artifacts
        metadata["device_functions"] = values["device"].functions
    if "emulation" in values:
        artifacts["emulation"] = values["emulation"].library
        metadata["emulation"] = emulation_metadata(request, values["emulation"].shared_memory)
    if "host" in values:
        artifacts |= values["host"].artifacts
        metadata["workspace_bytes"] = values["host"].workspace_bytes
    if "jit" in values:
        metadata["jit"] = values["jit"].describe()
    else:
        metadata |= tuning_metadata(request, tuned_kernels(values))
    if carries_ir(request):
        artifacts["mlir"] = values[PARSE_STAGE].canonical_form
    return artifacts, metadata


def carries_ir(request: CompileRequest) -> bool:
    """Whether the kernel may be compiled again when it is called, for which it needs its canonical IR."""
    return request.options.is_jit or request.options.widens_on(TARGETS[request.target])


def program_metadata(values: Values) -> dict[str, Any]:
    """Return the fields of metadata.json that the common stages decide. Equal keys must give equal metadata."""
    parsed: Parsed = values[PARSE_STAGE]
    signature, weights = values["legalize"].signature, parsed.weights.listed
    result_sizes = describe_result_sizes(values["linalg"]) if "linalg" in values else {}
    return {
        "signature": signature.describe() | result_sizes | describe_convention(parsed.module, signature.name),
        "ir": parsed.ir_digest,
        # The host stage adds what a target's launches need.
        "workspace_bytes": values["loops"].footprint.workspace_bytes if "loops" in values else None,
    } | ({"weights": [weight.describe() for weight in weights]} if weights else {})


def target_metadata(request: CompileRequest) -> dict[str, Any]:
    """Return the fields that the request decides. The device functions are filled in later, if there are any."""
    target = TARGETS[request.target]
    options = request.options.for_target(target)
    return {
        "format": METADATA_FORMAT,
        "target": target.name,
        "kind": target.backend.kind,
        "host_triple": options.host_triple,
        "device_functions": [],
        "options": options.keyed(target),
        "toolchain": toolchain_of(target, emulated=options.emulate, language=options.language_name),
    }


def tuned_kernels(values: Values) -> list[str]:
    """Return the kernels that got the configurations that the option `tuning` asks for."""
    return [name for stage in ("cpu", "schedule") if stage in values for name in values[stage].tuned]


def tuning_metadata(request: CompileRequest, tuned: Collection[str]) -> dict[str, Any]:
    """Say which entries of the option `tuning` were used, if it has any."""
    if not (names := {name for name, _ in request.options.tuning}):
        return {}
    return {"tuning": {"applied": sorted(set(tuned)), "stale": sorted(names.difference(tuned))}}


def candidates_metadata(values: Values) -> dict[str, Any]:
    return (
        {"candidates": [each.model_dump() for each in values["candidates"].kernels]} if "candidates" in values else {}
    )


def emulation_metadata(request: CompileRequest, shared_memory: Mapping[str, int]) -> dict[str, Any]:
    warp_size = request.options.hardware_of(TARGETS[request.target]).warp_size
    return {"warp_size": warp_size, "shared_memory": dict(shared_memory)}
