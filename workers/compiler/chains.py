"""Lists the stages, and chains them for a target. `runner.py` runs the chains.

A target goes through the common stages, then its backend's, then the host stage:

    parse  legalize  specialize  linalg  loops    schedule  gpu  lowlevel  amend  llvm  ptx  device    host

The middle group is NVIDIA's. AMD and the simulator have no `ptx`, and a CPU has the one stage `cpu` in its place.
A source that was exported for several platforms gets a `bind` stage after `parse`. A JIT kernel goes from `legalize`
to a `jit` stage and stops there. Otherwise, with the option `emulate`, the backend's emulation stage comes last.

A model is cut after `loops`. Each of its kernels then goes through the backend's stages alone, and so does its host
program through the host stage.
"""

import operator
import pkgutil
from collections.abc import Sequence

from workers.compiler.backends.gpu import CANDIDATES, SCHEDULE
from workers.compiler.failures import PARSE_STAGE
from workers.compiler.frontend.graph.settings import specialize_settings
from workers.compiler.frontend.jit import find_needs
from workers.compiler.frontend.legalize.stage import legalize, legalize_settings
from workers.compiler.frontend.parse.platforms import bind_platform, binding_for
from workers.compiler.frontend.parse.stage import Parsed, parse_program
from workers.compiler.frontend.to_linalg import to_linalg
from workers.compiler.fusion.stage import specialize
from workers.compiler.host.stage import HostSettings, host_for_cpu, host_for_device, host_object_for_cpu
from workers.compiler.ir.signature import MAX_ELEMENTS
from workers.compiler.kernels.kernel import MAX_ELEMENTS_32_BIT
from workers.compiler.memory.stage import to_loops
from workers.compiler.runner import Step
from workers.compiler.stages import Codegen, Input, Stage
from workers.spec.backends import BACKENDS
from workers.spec.messages import CompileRequest
from workers.spec.options import Options
from workers.spec.targets import TARGETS, Target

Chain = list[Step]


def _host_settings(target: Target, options: Options) -> HostSettings:
    limit = MAX_ELEMENTS if options.index_64bit or target.cpu else MAX_ELEMENTS_32_BIT
    has_timers = options.for_tuning and bool(target.cpu)
    return HostSettings(options.host_triple, limit, options.embed_memref_prints, options.widens_on(target), has_timers)


PARSE = Step(Stage(PARSE_STAGE, parse_program))
_MODULE = Input(PARSE_STAGE, pick=operator.attrgetter("module"))
# This follows `parse` only if the source was exported for several platforms. Its settings come from that source.
_BIND = Stage("bind", bind_platform)
_LEGALIZE = Stage("legalize", legalize, legalize_settings)
# These take a parsed module to its kernels and its host program.
COMMON_STAGES = (
    _LEGALIZE,
    Stage("specialize", specialize, specialize_settings),
    Stage("linalg", to_linalg),
    Stage("loops", to_loops),
)
_JIT_STAGES = (_LEGALIZE, Stage("jit", find_needs, suffix="txt"))
# Host code takes only the grids from the schedules, so all GPUs whose grids agree share it.
_HOST_INPUTS = (Input("loops"), Input("schedule", pick=operator.attrgetter("grids")))
_HOST_FOR_DEVICE = Stage("host", host_for_device, _host_settings, inputs=_HOST_INPUTS, suffix="ll")
_HOST_FOR_CPU = Stage("host", host_for_cpu, _host_settings, inputs=(Input("loops"), Input("cpu")), suffix="ll")
_HOST_OBJECT_FOR_CPU = Stage("host", host_object_for_cpu, _host_settings, suffix="ll")
# These are loaded now, so that the fork server pays for the imports once, and not each compile process.
_CODEGENS: dict[str, Codegen] = {each.codegen: pkgutil.resolve_name(each.codegen) for each in BACKENDS.values()}


def codegen_of(target: Target) -> Codegen:
    return _CODEGENS[target.backend.codegen]


def front_chain(parsed: Parsed, request: CompileRequest) -> Chain:
    """Return the steps up to `loops`, or all those of a JIT kernel."""
    target, chain = TARGETS[request.target], [PARSE]
    if binding := binding_for(parsed.module, target, request.options.entry):
        chain.append(Step(_BIND, binding, (_MODULE,)))
    return _extended(chain, _JIT_STAGES if request.options.is_jit else COMMON_STAGES, request)


def whole_chain(front: Chain, request: CompileRequest) -> Chain:
    """Go on from `loops` to all the artifacts of a program that is not cut."""
    target = TARGETS[request.target]
    codegen, host = codegen_of(target), _HOST_FOR_CPU if target.cpu else _HOST_FOR_DEVICE
    return _extended(front, (*codegen.for_program, host, *_emulation(request), *_candidates(request)), request)


def kernel_chain(load: Step, request: CompileRequest) -> Chain:
    """Return the steps that make an object of one kernel of a model. `load` stands in for the stage `loops`."""
    return _extended([load], (*codegen_of(TARGETS[request.target]).for_kernel, *_emulation(request)), request)


def host_chain(front: Chain, request: CompileRequest) -> Chain:
    """Go on from `loops` to the host code alone. No device code is made."""
    is_cpu = TARGETS[request.target].cpu
    stages = (_HOST_OBJECT_FOR_CPU,) if is_cpu else (SCHEDULE, _HOST_FOR_DEVICE)
    return _extended(front, (*stages, *_candidates(request)), request)


def _candidates(request: CompileRequest) -> list[Stage]:
    return [codegen_of(TARGETS[request.target]).candidates or CANDIDATES] if request.options.for_tuning else []


def _emulation(request: CompileRequest) -> list[Stage]:
    target = TARGETS[request.target]
    stage = codegen_of(target).emulation
    return [stage] if stage and request.options.emulates(target) else []


def _extended(chain: Chain, stages: Sequence[Stage], request: CompileRequest) -> Chain:
    target, chain = TARGETS[request.target], list(chain)
    options = request.options.for_target(target)
    for stage in stages:
        previous = _MODULE if chain[-1] is PARSE else Input(chain[-1].stage.name)
        settings = stage.settings(target, options) if stage.settings else None
        chain.append(Step(stage, settings, stage.inputs or (previous,)))
    return chain
