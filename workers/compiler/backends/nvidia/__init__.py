"""The NVIDIA backend's stages: the gpu dialect becomes NVVM, LLVM IR, PTX and then, for `sm_NN`, a cubin."""

from workers.compiler.backends.amend import AMEND
from workers.compiler.backends.gpu import GPU_STAGES
from workers.compiler.backends.nvidia.cubin import cubin_image, cubin_object, link_cubin
from workers.compiler.backends.nvidia.joining import joined_ptx
from workers.compiler.backends.nvidia.ptx import Ptx, machine_for, optimize, ptx_image, ptx_object, to_nvvm, to_ptx
from workers.compiler.backends.optimizer import optimizer_settings
from workers.compiler.stages import Codegen, Input, Stage

_TO_PTX = (
    *GPU_STAGES,
    Stage("lowlevel", to_nvvm),
    AMEND,
    Stage("llvm", optimize, optimizer_settings, suffix="ll"),
    Stage("ptx", to_ptx, lambda target, _: machine_for(target), suffix="ptx"),
)


def _emulate(ptx: Ptx, triple: str) -> object:
    # This is imported here, so that a build which does not emulate does not pay for the tables of instructions.
    from workers.compiler.backends.emulation.stage import emulate_ptx

    return emulate_ptx(ptx.text, triple)


_EMULATION = Stage("emulation", _emulate, lambda _, options: options.host_triple, inputs=(Input("ptx"),), suffix="ll")
PTX = Codegen(
    for_program=(*_TO_PTX, Stage("device", ptx_image, suffix="txt")),
    for_kernel=(*_TO_PTX, Stage("device", ptx_object, suffix="txt")),
    link=lambda objects, *_: {"ptx": joined_ptx([each.decode() for each in objects]).encode()},
    emulation=_EMULATION,
)
CUBIN = Codegen(
    for_program=(*_TO_PTX, Stage("device", cubin_image, lambda target, _: target.processor, suffix="txt")),
    for_kernel=(*_TO_PTX, Stage("device", cubin_object, lambda target, _: target.processor, suffix="txt")),
    link=lambda objects, target, _: {"cubin": link_cubin(objects, target.processor)},
    emulation=_EMULATION,
)
