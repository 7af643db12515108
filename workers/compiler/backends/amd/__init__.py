"""The AMD backend's stages: the gpu dialect becomes ROCDL, LLVM IR and then an hsaco."""

from dataclasses import dataclass

from workers.compiler.backends.amd.hsaco import hsaco_image, hsaco_object, link_hsaco, machine_for, optimize, to_rocdl
from workers.compiler.backends.amend import AMEND
from workers.compiler.backends.gpu import GPU_STAGES, fingerprint
from workers.compiler.backends.optimizer import Optimized, optimizer_settings
from workers.compiler.stages import Codegen, Input, Stage
from workers.spec.options import Options
from workers.spec.targets import Target

_TO_LLVM = (
    *GPU_STAGES,
    Stage("lowlevel", to_rocdl, lambda target, _: target.processor, fingerprint=fingerprint),
    AMEND,
    Stage("llvm", optimize, optimizer_settings, suffix="ll"),
)


@dataclass(frozen=True)
class _EmulationSettings:
    processor: str
    wave_size: int
    triple: str


def _emulation_settings(target: Target, options: Options) -> _EmulationSettings:
    return _EmulationSettings(target.processor, options.hardware_of(target).warp_size, options.host_triple)


def _emulate(optimized: Optimized, settings: _EmulationSettings) -> object:
    # This is imported here, so that a build which does not emulate does not pay for the tables of intrinsics.
    from workers.compiler.backends.emulation.stage import emulate_amdgpu

    return emulate_amdgpu(optimized.module.as_bitcode(), settings.processor, settings.wave_size, settings.triple)


CODEGEN = Codegen(
    for_program=(*_TO_LLVM, Stage("device", hsaco_image, lambda target, _: machine_for(target), suffix="s")),
    for_kernel=(*_TO_LLVM, Stage("device", hsaco_object, lambda target, _: machine_for(target), suffix="s")),
    link=lambda objects, *_: {"hsaco": link_hsaco(objects)},
    emulation=Stage("emulation", _emulate, _emulation_settings, inputs=(Input("llvm"),), suffix="ll"),
)
