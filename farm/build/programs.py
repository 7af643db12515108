"""Builds one kernel for one target, and loads the result as a `Program`."""

import logging

from farm.build.delivery import build_and_deliver, describe, fill_own_caches
from farm.build.farm_protocol import Farm
from farm.errors import CompileError, CompilerCrashed
from farm.runtime import Program
from farm.runtime.artifact_folder import code_among, weights_among
from farm.runtime.devices.weights import WeightLoader
from farm.spec.kernels import Kernel
from farm.spec.reports import report, stale_tuning
from farm.spec.status import JobStatus

_log = logging.getLogger(__name__)


def compile_kernel(farm: Farm, kernel: Kernel) -> Program:
    """Build a kernel that has one target, and load the result. Raise `CompileError` if it fails."""

    def deliver(status: JobStatus) -> Program:
        (result,) = status.results
        if result.state == "cancelled":
            raise CompileError(f"the job {status.id} was cancelled on the server")
        if result.failure:
            error = CompilerCrashed if result.failure.kind == "crash" else CompileError
            raise error(report(result.failure, kernel.origin))
        if notice := stale_tuning(result.metadata or {}):
            _log.warning("%s: %s", kernel.origin.label, notice)
        farm.fetch([result])
        fill_own_caches(farm, [kernel], status)
        artifacts = {name: farm.blob(digest) for name, digest in code_among(result.artifacts).items()}
        weights = WeightLoader(farm.open_blob).load(weights_among(result.artifacts))
        emulate = kernel.shards[result.target].emulate
        return Program(describe(result), artifacts, weights, cached=result.state == "hit", emulate=emulate)

    return build_and_deliver(farm, lambda: farm.build([kernel], lambda status: None), deliver)[1]
