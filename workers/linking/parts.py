"""Gathers what a link joins: each target's host code as an object file, and the device images in their containers."""

import re
from dataclasses import dataclass
from typing import Any

from workers.compiler import pipeline
from workers.compiler.ir.host_interface import GEOMETRY
from workers.linking.containers import Container, fatbin, offload_bundle
from workers.linking.objects import Glue, joined
from workers.spec.messages import CompileRequest, Linking, Outcome
from workers.spec.options import Options
from workers.spec.targets import TARGETS, Target
from workers.spec.weights import Weight

# An embedded weight starts at a multiple of this many bytes, as the runtime's own buffers do.
_CACHE_LINE = 64


@dataclass(frozen=True)
class Variant:
    """One target of a linked kernel."""

    target: Target
    options: Options
    built: Outcome
    # This is the symbol of its host code, or None if it is compiled at its first call.
    entry_symbol: str | None

    @property
    def kind_code(self) -> int:
        """The value of farm.c's enum for this kind of code, such as `KIND_CUBIN`."""
        assert self.target.backend.variant_kind is not None
        return self.target.backend.variant_kind

    @property
    def geometries(self) -> list[list[int]]:
        """The fields of a FarmGeometry, for each device function."""
        return [[each[field.name] for field in GEOMETRY.fields] for each in self.built.metadata["device_functions"]]

    @property
    def dynamic_shared_memory(self) -> list[int]:
        """The bytes that a launch of each device function asks for."""
        return [each.get("dynamic_shared_memory", 0) for each in self.built.metadata["device_functions"]]


class Parts:
    """What goes into a linked kernel, whether for `farm_interface.py` or for `tensorflow_interface.py`.

    The interface adds its own LLVM IR to `glue`, and then calls `object_exporting`.

    `variants` has the targets, with the best first. Those whose host code is the same share one entry point.
    `objects` has an object file for each entry point. `gpu_host_code` has the host code of the GPU targets that are
    compiled ahead of time, and `containers` has their images. `Link` has checked that all have one host triple.
    `weight_data` has the bytes of the `weights` by digest if they are to be in the object, and is otherwise empty.
    """

    def __init__(self, source: bytes, linking: Linking) -> None:
        link, built = linking.link, linking.built
        self.source, self.link, self.glue = source, link, Glue()
        self.weights, self.weight_data = linking.weights, linking.weight_data
        self._weight_constants: dict[str, str] = {}
        names = sorted(link.members, key=_preference)
        self.signature: dict[str, Any] = built[names[0]].metadata["signature"]
        self.triple: str = built[names[0]].metadata["host_triple"]

        ahead_of_time = [name for name in names if not link.members[name].is_jit]
        on_gpus = [name for name in ahead_of_time if TARGETS[name].device]
        # `host_code` never reads `toolchain`, and `link.py` has checked the whole installation's digest already.
        compiles = [CompileRequest(target=name, options=link.members[name], toolchain="") for name in on_gpus]
        # A GPU target's build keeps its host code only as a shared library, which cannot be linked, so it is
        # compiled again. A CPU target's has an object file already.
        self.gpu_host_code = dict(zip(on_gpus, pipeline.host_code(source, compiles) if compiles else (), strict=True))
        objects_of = {
            name: tuple(self.gpu_host_code[name].objects)
            if name in self.gpu_host_code
            else (built[name].artifacts["object"],)
            for name in ahead_of_time
        }
        distinct = dict.fromkeys(objects_of.values())
        entries = {objects: f"farm_entry_{number}" for number, objects in enumerate(distinct)}
        self.objects = [joined(objects, {self.signature["symbol"]: entry}) for objects, entry in entries.items()]
        for entry in entries.values():
            self.glue.add(f"declare hidden i32 @{entry}(ptr, ptr, ptr, ptr)")
        entry_of = {name: entries[objects] for name, objects in objects_of.items()}
        self.variants = [Variant(TARGETS[name], link.members[name], built[name], entry_of.get(name)) for name in names]

        def images(container: str) -> dict[str, bytes]:
            held = [name for name in on_gpus if TARGETS[name].backend.container == container]
            return {name: built[name].artifacts[TARGETS[name].backend.kind] for name in held}

        self.containers: list[Container] = []
        if in_fatbin := images("fatbin"):
            self.containers.append(fatbin(in_fatbin))
        if in_bundle := images("bundle"):
            self.containers.append(offload_bundle(in_bundle, self.triple))
        # This maps each container's name to the constant that holds it.
        self.embedded = {
            each.name: self.glue.data(each.data, f', section "{each.section}", align {each.alignment}')
            for each in self.containers
        }

    def geometry_table(self, variant: Variant) -> str:
        """Add the variant's array of FarmGeometry to the glue, and return its name."""
        return self.glue.array("i64", [number for geometry in variant.geometries for number in geometry])

    def weight_constant(self, weight: Weight) -> str:
        """Add the weight's bytes to the glue, and return their name, or `null` if they are not to be in the object."""
        if weight.digest in self.weight_data and weight.digest not in self._weight_constants:
            data = self.weight_data[weight.digest]
            self._weight_constants[weight.digest] = self.glue.data(data, f", align {_CACHE_LINE}")
        return self._weight_constants.get(weight.digest, "null")

    def object_exporting(self, symbol: str) -> bytes:
        """Return the glue and all the host code as one object file."""
        return joined([self.glue.compiled(self.triple), *self.objects], {symbol: symbol})


def _preference(name: str) -> tuple[int, int, int, str]:
    """Sort by the backend's `variant_kind`, and then with the newest architecture first, and `sm_90a` before `sm_90`.

    The newest is taken to be the one whose name's digits make the largest number. The order matters only among
    NVIDIA's targets and among CPUs, where several may run on one device. An hsaco runs on just one architecture.
    """
    return TARGETS[name].backend.variant_kind or 0, -int(re.sub(r"\D", "", name)), -len(name), name
