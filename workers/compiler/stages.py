"""The stages that each kind of target goes through, in order."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from workers.compiler.backends.amd import codegen as amd
from workers.compiler.backends.amend import amend
from workers.compiler.backends.cpu import cpu_settings, to_cpu
from workers.compiler.backends.image import Optimized
from workers.compiler.backends.lowlevel import to_nvvm, to_rocdl
from workers.compiler.backends.nvidia import codegen as nvidia
from workers.compiler.backends.simulator.image import SimulatorLibrary, simulator_image
from workers.compiler.backends.simulator.lowering import to_simulator
from workers.compiler.frontend.jit import find_needs
from workers.compiler.frontend.legalize.stage import legalize, legalize_settings
from workers.compiler.frontend.parse.platforms import bind_platform
from workers.compiler.frontend.parse.stage import parse
from workers.compiler.frontend.specialize import specialize, specialize_settings
from workers.compiler.frontend.to_linalg import to_linalg
from workers.compiler.host.stage import HostSettings, host_for_cpu, host_for_device
from workers.compiler.ir.signature import MAX_ELEMENTS
from workers.compiler.memory.stage import Loops, to_loops
from workers.compiler.schedules.gpu.stage import MAX_ELEMENTS_32_BIT, DeviceModule, Schedule, schedule_for, to_gpu
from workers.spec.options import Options
from workers.spec.targets import Kind, Target


@dataclass(frozen=True, eq=False)
class Stage:
    """`run` sees its input and what `settings` picked, and nothing else. So shards that agree on both share it."""

    name: str
    run: Callable[[Any, Any], Any]
    settings: Callable[[Target, Options], Hashable] = lambda target, options: None
    # The stage whose result is the input, if that is not the one before.
    after: str | None = None
    suffix: str = "mlir"


def _host(target: Target, options: Options) -> HostSettings:
    limit = MAX_ELEMENTS if options.index_64bit or target.kind == "cpu" else MAX_ELEMENTS_32_BIT
    return HostSettings(
        target.triple or options.host_triple, limit, options.embed_memref_prints, options.widens_on(target)
    )


def _schedules(target: Target, options: Options) -> tuple[Schedule, Schedule]:
    """The second is for a program whose types show that it is too large for 32-bit indices."""
    for_large = options.model_copy(update={"index_64bit": True}) if options.widens_on(target) else options
    return schedule_for(target, options), schedule_for(target, for_large)


def _to_gpu(loops: Loops, schedules: tuple[Schedule, Schedule]) -> DeviceModule:
    usual, for_large = schedules
    return to_gpu(loops, for_large if loops.footprint.largest_static > MAX_ELEMENTS_32_BIT else usual)


def _emulate_ptx(ptx: nvidia.Ptx, triple: str) -> SimulatorLibrary:
    # Imported here, so that a build which does not emulate does not pay for the tables.
    from workers.compiler.backends.emulation.stage import emulate_ptx

    return emulate_ptx(ptx.text, triple)


def _emulate_amdgpu(optimized: Optimized, settings: tuple[int, str]) -> SimulatorLibrary:
    from workers.compiler.backends.emulation.stage import emulate_amdgpu

    return emulate_amdgpu(optimized.module.as_bitcode(), *settings)


PARSE = Stage("parse", lambda source, _: parse(source))
# Follows `parse` only for a source with a platform to bind. Its settings come from that source.
BIND = Stage("bind", bind_platform)
_LEGALIZE = Stage("legalize", legalize, legalize_settings)
# For every kind of target, in place of its own stages. Those run when the program is called.
JIT = (PARSE, _LEGALIZE, Stage("jit", lambda program, _: find_needs(program), suffix="txt"))
_COMMON = (
    PARSE,
    _LEGALIZE,
    Stage("specialize", specialize, specialize_settings),
    Stage("linalg", lambda program, _: to_linalg(program)),
    Stage("loops", lambda program, _: to_loops(program)),
)
_GPU = (*_COMMON, Stage("gpu", _to_gpu, _schedules))
_AMEND = Stage("amend", amend, lambda _, options: options.enable_ftz)
_HOST = Stage("host", host_for_device, _host, after="loops", suffix="ll")
_PTX = (
    *_GPU,
    Stage("lowlevel", to_nvvm),
    _AMEND,
    Stage(
        "llvm", nvidia.optimize, lambda target, options: (nvidia.machine_for(target), options.enable_ftz), suffix="ll"
    ),
    Stage("ptx", nvidia.to_ptx, lambda target, _: nvidia.machine_for(target), suffix="ptx"),
)

PIPELINES: dict[Kind, tuple[Stage, ...]] = {
    "cubin": (*_PTX, Stage("device", nvidia.cubin_image, lambda target, _: target.processor, suffix="txt"), _HOST),
    "ptx": (*_PTX, Stage("device", nvidia.ptx_image, suffix="txt"), _HOST),
    "hsaco": (
        *_GPU,
        Stage("lowlevel", to_rocdl),
        _AMEND,
        Stage(
            "llvm",
            amd.optimize,
            lambda target, options: (amd.optimizing_machine_for(target), options.enable_ftz),
            suffix="ll",
        ),
        Stage("device", amd.hsaco_image, lambda target, _: amd.machine_for(target), suffix="s"),
        _HOST,
    ),
    "sim": (
        *_GPU,
        Stage("lowlevel", to_simulator, lambda _, options: options.enable_ftz),
        # Told that the hardware flushes, LLVM would remove the code that flushes in its place.
        Stage("amend", amend, lambda *_: False),
        Stage("device", simulator_image, lambda _, options: options.host_triple, suffix="ll"),
        _HOST,
    ),
    "cpu": (*_COMMON, Stage("cpu", to_cpu, cpu_settings, suffix="ll"), Stage("host", host_for_cpu, _host, suffix="ll")),
}

_PTX_EMULATION = Stage("emulation", _emulate_ptx, lambda _, options: options.host_triple, after="ptx", suffix="ll")
# With `emulate`, this follows a target's own stages, and changes none of them.
EMULATIONS: dict[Kind, Stage] = {
    "cubin": _PTX_EMULATION,
    "ptx": _PTX_EMULATION,
    "hsaco": Stage(
        "emulation",
        _emulate_amdgpu,
        lambda target, options: (Options().device_of(target).warp_size, options.host_triple),
        after="llvm",
        suffix="ll",
    ),
}
