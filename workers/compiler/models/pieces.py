"""Compiles one piece of a model for some targets: a kernel, from its description, or the host program, from the plan.

A kernel's outcome has the artifact `object`, and with the option `emulate` also `emulation`. The host program's has the
shard's own metadata and artifacts, as far as they do not depend on the kernels' code. On a CPU that is an `object`.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from workers.compiler.chains import host_chain, kernel_chain
from workers.compiler.kernels import descriptions
from workers.compiler.models.plan import load_loops
from workers.compiler.outcomes import (
    Contents,
    Values,
    candidates_metadata,
    carries_ir,
    outcome_of,
    target_metadata,
    tuned_kernels,
)
from workers.compiler.runner import Announce, Result, Runner, Step
from workers.compiler.stages import Stage
from workers.spec.messages import CompileRequest, Outcome

# These have the name of the stage whose result they read back, so that the later stages find their input.
_LOAD_KERNEL = Step(Stage("loops", lambda description: descriptions.load([description])))
_LOAD_HOST = Step(Stage("loops", load_loops))


def compile_kernel(
    description: bytes, compiles: Sequence[CompileRequest], announce: Announce, *, dumps: bool = False
) -> list[Outcome]:
    runner = Runner(description, announce, is_user_source=False)
    # A kernel's key leaves out the other options, so its stages must not see them.
    requests = [each.model_copy(update={"options": each.options.for_kernels()}) for each in compiles]
    built = runner.run([kernel_chain(_LOAD_KERNEL, each) for each in requests])
    return [outcome_of(results, _kernel_contents, dumps=dumps) for results in built]


def compile_host(
    plan: bytes, compiles: Sequence[CompileRequest], announce: Announce, *, dumps: bool = False
) -> list[Outcome]:
    built = zip(compiles, host_results(plan, compiles, announce), strict=True)
    return [outcome_of(results, functools.partial(_host_contents, each), dumps=dumps) for each, results in built]


def host_results(plan: bytes, compiles: Sequence[CompileRequest], announce: Announce) -> Sequence[Mapping[str, Result]]:
    return Runner(plan, announce, is_user_source=False).run([host_chain([_LOAD_HOST], each) for each in compiles])


def _kernel_contents(values: Values) -> Contents:
    metadata: dict[str, Any] = {"tuned": tuned} if (tuned := tuned_kernels(values)) else {}
    if "device" not in values:
        return {"object": values["cpu"].object_file}, metadata | {"device_functions": []}
    artifacts = dict(values["device"].artifacts)
    metadata["device_functions"] = values["device"].functions
    if "emulation" in values:
        artifacts["emulation"] = values["emulation"].object_file
        metadata["emulated_shared_memory"] = values["emulation"].shared_memory
    return artifacts, metadata


def _host_contents(request: CompileRequest, values: Values) -> Contents:
    loops = values["loops"]
    ir = {"mlir": loops.ir} if carries_ir(request) else {}
    workspace = {"workspace_bytes": values["host"].workspace_bytes}
    return values["host"].artifacts | ir, loops.metadata | workspace | target_metadata(request) | candidates_metadata(
        values
    )
