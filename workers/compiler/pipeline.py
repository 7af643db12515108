"""The compiler's entry: one source and its targets go in, and each target's artifacts and metadata come out.

`chains.py` lists the stages. A program of a few kernels goes through all of them at once. A model is cut into pieces
after the stage `loops`, and each later request then asks for one piece: see `models/`.
"""

import functools
from collections.abc import Mapping, Sequence

from workers.compiler.chains import PARSE, Chain, front_chain, host_chain, whole_chain
from workers.compiler.failures import PARSE_STAGE, failure_of
from workers.compiler.frontend.parse.stage import parse, parse_program
from workers.compiler.host.stage import HostCode
from workers.compiler.models.assembly import ASSEMBLY_STAGE, assemble
from workers.compiler.models.pieces import compile_host, compile_kernel, host_results
from workers.compiler.models.plan import cut, is_model
from workers.compiler.models.whole import build_whole
from workers.compiler.outcomes import Contents, Values, carries_ir, outcome_of, whole_contents
from workers.compiler.runner import Announce, Result, Runner
from workers.spec.messages import (
    CANONICAL_FORM,
    READABLE_FORM,
    TOOLCHAIN_CHECK,
    CompileRequest,
    Failure,
    Outcome,
    SourceRequest,
)
from workers.spec.plans import PLAN_ARTIFACT

__all__ = ["Announce", "host_code", "run"]


def _unannounced(stage: str, compiles: list[int]) -> None:
    """Stand in for `Announce` where no guard is watching the stages."""


def run(request: SourceRequest, announce: Announce = _unannounced) -> list[Outcome]:
    """Return an outcome for each compile. A request with none gets a single one, with the source's digest.

    A compile that was keyed for another toolchain than the installed one is refused, and the others still run.
    """
    if not request.compiles:
        announce(PARSE_STAGE, [0])
        return [_canonicalize(request)]
    # `CompileRequest.of` fills in the installed toolchain's digest, so this compares that with the request's.
    accepted = [at for at, each in enumerate(request.compiles) if each == CompileRequest.of(each.target, each.options)]
    compiles = [request.compiles[at] for at in accepted]
    outcomes = dict(zip(accepted, _run(request, compiles, _among(accepted, announce)) if accepted else (), strict=True))
    return [outcomes[at] if at in outcomes else _refusal() for at in range(len(request.compiles))]


def host_code(source: bytes, compiles: Sequence[CompileRequest]) -> list[HostCode]:
    """Make the host code again, for the link step, of GPU targets that have been built. No device code is made."""
    runner = Runner(source, _unannounced)
    chains, planner = _front_chains(runner, compiles), _Planner()
    fronts = runner.run(chains)
    by_plan: dict[bytes | None, list[int]] = {}
    for number, (request, results) in enumerate(zip(compiles, fronts, strict=True)):
        values = {name: result.value for name, result in results.items()}
        plan = planner.contents(request, values)[0][PLAN_ARTIFACT] if _has_model(results) else None
        by_plan.setdefault(plan, []).append(number)
    codes: dict[int, HostCode] = {}
    for plan, numbers in by_plan.items():
        if plan:
            built = host_results(plan, [compiles[at] for at in numbers], _unannounced)
        else:
            built = runner.run([host_chain(chains[at], compiles[at]) for at in numbers])
        codes |= {at: results["host"].value for at, results in zip(numbers, built, strict=True)}
    return [codes[at] for at in range(len(compiles))]


def _run(request: SourceRequest, compiles: Sequence[CompileRequest], announce: Announce) -> list[Outcome]:
    match request.step:
        case "kernel":
            return compile_kernel(request.source, compiles, announce)
        case "host":
            return compile_host(request.source, compiles, announce)
        case "assembly":
            announce(ASSEMBLY_STAGE, [0])
            return [assemble(compiles[0], request.pieces[0], request.pieces[1:])]
    outcomes = _compile_or_plan(request, compiles, announce)
    by_plan: dict[bytes, list[int]] = {}
    for number, outcome in enumerate(outcomes):
        if outcome.is_plan and request.step == "whole":
            by_plan.setdefault(outcome.artifacts[PLAN_ARTIFACT], []).append(number)
    for numbers in by_plan.values():
        planned, sharing = [outcomes[at] for at in numbers], [compiles[at] for at in numbers]
        built = build_whole(planned, sharing, _among(numbers, announce), dumps=request.dump_stages)
        for number, outcome in zip(numbers, built, strict=True):
            outcomes[number] = outcome
    return outcomes


def _compile_or_plan(asked: SourceRequest, compiles: Sequence[CompileRequest], announce: Announce) -> list[Outcome]:
    """Return each compile's artifacts or, where the program turns out to be a model, its plan."""
    runner, planner = Runner(asked.source, announce), _Planner()
    chains = _front_chains(runner, compiles)
    are_models = list(map(_has_model, runner.run(chains)))
    for number, request in enumerate(compiles):
        if len(chains[number]) > 1 and not (are_models[number] or request.options.is_jit or asked.step == "plan_only"):
            chains[number] = whole_chain(chains[number], request)
    outcomes = []
    for request, results, has_model in zip(compiles, runner.run(chains), are_models, strict=True):
        contents = functools.partial(planner.contents if has_model else whole_contents, request)
        outcome = outcome_of(results, contents, dumps=asked.dump_stages)
        outcomes.append(outcome.model_copy(update={"is_plan": not outcome.failure}) if has_model else outcome)
    return outcomes


def _front_chains(runner: Runner, compiles: Sequence[CompileRequest]) -> list[Chain]:
    """List each compile's steps up to `loops`. This parses the source, which decides whether there is a `bind`."""
    parsed = runner.run([[PARSE]] * len(compiles))[0][PARSE_STAGE].value
    return [[PARSE] if isinstance(parsed, Failure) else front_chain(parsed, each) for each in compiles]


def _has_model(results: Mapping[str, Result]) -> bool:
    return "loops" in results and not isinstance(loops := results["loops"].value, Failure) and is_model(loops)


class _Planner:
    """Cuts a model once for all the targets that have shared its stage `loops`."""

    def __init__(self) -> None:
        self._plans: dict[tuple[int, bool], Contents] = {}

    def contents(self, request: CompileRequest, values: Values) -> Contents:
        if (key := (id(values["loops"]), carries_ir(request))) not in self._plans:
            self._plans[key] = cut(values, carries_ir=carries_ir(request))
        return self._plans[key]


def _among(positions: Sequence[int], announce: Announce) -> Announce:
    """Adapt `announce` to a caller that is given only the compiles at these positions."""
    return lambda stage, numbers: announce(stage, [positions[number] for number in numbers])


def _canonicalize(request: SourceRequest) -> Outcome:
    """Return a source's digest and its weights. The bytes of those that it holds come too if they are asked for."""
    try:
        parsed = parse_program(request.source)
        for problem in parsed.weights.problems:
            raise problem
        dumps = (
            {CANONICAL_FORM: parsed.canonical_form.decode(), READABLE_FORM: str(parsed)} if request.dump_stages else {}
        )
        blobs = parsed.weights.blobs if request.step == "weights" else {}
        return Outcome(ir_digest=parsed.ir_digest, weights=tuple(parsed.weights.listed), artifacts=blobs, dumps=dumps)
    except Exception as error:
        return Outcome(failure=failure_of(error, PARSE_STAGE, request.source, parse))


def _refusal() -> Outcome:
    message = "the installed compiler is not the one that this build was keyed for"
    return Outcome(failure=Failure(kind="fault", stage=TOOLCHAIN_CHECK, message=message, hint="Restart it."))
