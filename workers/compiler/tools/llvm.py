"""LLVM, in process: optimizing and code generation for every target."""

import functools
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import binding

Module: TypeAlias = Any

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
# libdevice asks whether square roots may be approximate, and takes no answer for a yes.
binding.set_option("farm", "-nvvm-reflect-add=__CUDA_PREC_SQRT=1")


@dataclass(frozen=True)
class Machine:
    triple: str
    processor: str
    features: str = ""
    level: int = 2

    @staticmethod
    def baseline(triple: str, level: int = 2) -> "Machine":
        """The processor that every machine of this architecture can stand in for."""
        return Machine(triple, "x86-64" if triple.startswith("x86_64") else "generic", level=level)


@functools.cache
def _target_machine(machine: Machine) -> Any:
    target = binding.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.processor, machine.features, machine.level, "pic", "default")


def data_layout(machine: Machine) -> str:
    return str(_target_machine(machine).target_data)


def parse(text: str, machine: Machine, *libraries: bytes | str) -> Module:
    """A module in a context of its own, so that nothing compiled earlier can change its names."""
    context = binding.create_context()
    layout = data_layout(machine)
    module, *others = (
        binding.parse_bitcode(part, context) if isinstance(part, bytes) else binding.parse_assembly(part, context)
        for part in (f'target datalayout = "{layout}"\n{text}', *libraries)
    )
    for part in (module, *others):
        part.triple, part.data_layout = machine.triple, layout
    for other in others:
        module.link_in(other)
    # If both were in one cycle of garbage, the context could be destroyed first, and the module's end would crash.
    weakref.finalize(module, lambda _: None, context)
    return module


def optimize(
    module: Module, machine: Machine, exported: Collection[str] | None = None, *, vectorize: bool = True
) -> None:
    """With `exported`, everything else becomes private to the module, and is inlined unless it asks not to be."""
    if exported is not None:
        for value in (*module.functions, *module.global_variables):
            if value.is_declaration or value.name in exported or value.name.startswith("llvm."):
                continue
            value.linkage = "internal"
            if value.is_function and not any(b"noinline" in attributes for attributes in value.attributes):
                value.add_function_attribute("alwaysinline")
    tuning = binding.PipelineTuningOptions(speed_level=machine.level)
    if not vectorize:
        tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = binding.PassBuilder(_target_machine(machine), tuning)
    builder.getModulePassManager().run(module, builder)


def emit_object(module: Module, machine: Machine) -> bytes:
    """Code generation rewrites its module, which other targets may still need, so it gets a copy."""
    return bytes(_target_machine(machine).emit_object(module.clone()))


def emit_assembly(module: Module, machine: Machine) -> str:
    return str(_target_machine(machine).emit_assembly(module.clone()))
