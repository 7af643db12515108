"""Builds a model from its plan in this process, for a caller that wants its dumps or may not use the cache."""

from collections import Counter
from collections.abc import Sequence

from workers.compiler.models.assembly import ASSEMBLY_STAGE, assemble
from workers.compiler.models.pieces import compile_host, compile_kernel
from workers.compiler.runner import Announce
from workers.spec.messages import CompileRequest, Outcome
from workers.spec.plans import PLAN_ARTIFACT, Plan, planned_kernels


def build_whole(
    planned: Sequence[Outcome], compiles: Sequence[CompileRequest], announce: Announce, *, dumps: bool
) -> list[Outcome]:
    """Finish these compiles. `planned` has the outcome of each one's plan, and they all have the same blob."""
    plan, listed = planned[0].artifacts[PLAN_ARTIFACT], planned_kernels(planned[0].metadata)
    by_kernel = [compile_kernel(each, compiles, announce, dumps=dumps) for each in Plan.unpack(plan).kernels]
    hosts = compile_host(plan, compiles, announce, dumps=dumps)
    outcomes = []
    for number, (request, front, host) in enumerate(zip(compiles, planned, hosts, strict=True)):
        kernels = [of_kernel[number] for of_kernel in by_kernel]
        failures = (kernel.blamed(each.failure) for kernel, each in zip(listed, kernels, strict=True) if each.failure)
        announce(ASSEMBLY_STAGE, [number])
        failure = next(failures, host.failure)
        outcome = Outcome(failure=failure) if failure else assemble(request, host, kernels)
        seconds: Counter[str] = Counter()
        for each in (front, *kernels, host, outcome):
            seconds.update(each.stage_seconds)
        outcomes.append(outcome.model_copy(update={"stage_seconds": seconds, "dumps": _joined(front, kernels, host)}))
    return outcomes


def _joined(front: Outcome, kernels: Sequence[Outcome], host: Outcome) -> dict[str, str]:
    """Number the dumps as those of a program that is not cut, with all the kernels' texts in each stage's file."""
    texts: dict[str, list[str]] = {}
    # A piece's first dump repeats `loops`, and the host program's other dumps repeat the kernels' schedules.
    of_pieces = [item for each in kernels for item in list(each.dumps.items())[1:]]
    of_host = [(name, text) for name, text in host.dumps.items() if "-host." in name]
    for name, text in (*front.dumps.items(), *of_pieces, *of_host):
        texts.setdefault(name.partition("-")[2], []).append(text)
    return {f"{number:02}-{name}": "\n".join(parts) for number, (name, parts) in enumerate(texts.items())}
