"""Joins a model's pieces for one target: its kernels' objects become one image, which goes with its host code."""

import time
from collections.abc import Sequence

from workers.compiler.chains import codegen_of
from workers.compiler.failures import failure_of
from workers.compiler.host.cpu_library import model_artifacts
from workers.compiler.outcomes import emulation_metadata, tuning_metadata
from workers.spec.messages import CompileRequest, Outcome
from workers.spec.targets import TARGETS

ASSEMBLY_STAGE = "assembly"


def assemble(request: CompileRequest, host: Outcome, kernels: Sequence[Outcome]) -> Outcome:
    """Return the shard's outcome. `kernels` is in the order of the plan, which is how host code numbers them."""
    started, target = time.perf_counter(), TARGETS[request.target]
    options = request.options.for_target(target)
    artifacts, metadata = dict(host.artifacts), dict(host.metadata)
    # A CPU's host code is shared by shards that differ only in their tuning.
    metadata["options"] = options.keyed(target)
    metadata |= tuning_metadata(request, [name for each in kernels for name in each.metadata.get("tuned", ())])
    objects = [each.artifacts["object"] for each in kernels]
    metadata["device_functions"] = [function for each in kernels for function in each.metadata["device_functions"]]
    try:
        if link_image := codegen_of(target).link:
            artifacts |= link_image(objects, target, options)
        else:
            artifacts |= model_artifacts([host.artifacts["object"], *objects], options.host_triple)
        if options.emulate:
            # This is imported here, so that a build which does not emulate does not pay for the tables of instructions.
            from workers.compiler.backends.emulation.stage import link_emulation

            artifacts["emulation"] = link_emulation(
                [each.artifacts["emulation"] for each in kernels], options.host_triple
            )
            sizes = {name: size for each in kernels for name, size in each.metadata["emulated_shared_memory"].items()}
            metadata["emulation"] = emulation_metadata(request, sizes)
    except Exception as error:
        return Outcome(failure=failure_of(error, ASSEMBLY_STAGE))
    seconds = {ASSEMBLY_STAGE: round(time.perf_counter() - started, 6)}
    return Outcome(artifacts=artifacts, metadata=metadata, stage_seconds=seconds)
