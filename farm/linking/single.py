"""Builds and links one kernel, for `farm jit` and `tf_to_kernel`, which each want just one file."""

from farm.build.delivery import build_and_deliver
from farm.build.farm_protocol import Farm
from farm.errors import CompileError, CompilerCrashed
from farm.spec.kernels import Kernel
from farm.spec.reports import report
from farm.spec.status import JobStatus
from workers.spec.links import Interface


def linked_artifact(farm: Farm, kernel: Kernel, interface: Interface, artifact: str) -> bytes:
    """Return one artifact of the kernel's link, such as `object`. Raise CompileError if it does not build or link."""

    def succeeded(status: JobStatus) -> JobStatus:
        if failure := next((result.failure for result in status.results if result.failure), None):
            raise (CompilerCrashed if failure.kind == "crash" else CompileError)(report(failure, kernel.origin))
        if status.state != "succeeded":
            raise CompileError(f"the job {status.id} was cancelled on the server")
        return status

    def link() -> JobStatus:
        succeeded(farm.build([kernel], lambda status: None))
        return farm.link([kernel], interface, lambda status: None)

    def deliver(status: JobStatus) -> bytes:
        return farm.blob(succeeded(status).results[0].artifacts[artifact])

    return build_and_deliver(farm, link, deliver)[1]
