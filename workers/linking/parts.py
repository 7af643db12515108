"""A kernel's built targets, made ready for either interface."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workers.compiler import pipeline
from workers.linking.containers import Container, fatbin, offload_bundle
from workers.linking.objects import Glue, joined
from workers.spec.links import Link
from workers.spec.messages import CompileRequest, Outcome
from workers.spec.options import Options
from workers.spec.targets import TARGETS, Target

GEOMETRY_FIELDS = ("block_size", "elements_per_thread", "max_blocks")


@dataclass(frozen=True)
class Variant:
    target: Target
    options: Options
    built: Outcome
    # The symbol of its host code. None if it is compiled at its first call.
    entry: str | None

    @property
    def geometries(self) -> list[list[int]]:
        return [[each[field] for field in GEOMETRY_FIELDS] for each in self.built.metadata["device_functions"]]


class Parts:
    def __init__(self, source: bytes, link: Link, built: Mapping[str, Outcome]) -> None:
        self.source, self.link, self.glue = source, link, Glue()
        names = sorted(link.members, key=_preference)
        self.signature: dict[str, Any] = built[names[0]].metadata["signature"]
        self.triple: str = built[names[0]].metadata["host_triple"]

        ahead = [name for name in names if not link.members[name].is_jit]
        on_gpus = [name for name in ahead if TARGETS[name].device]
        compiles = [CompileRequest(target=name, options=link.members[name], toolchain="") for name in on_gpus]
        # A shard keeps its host code only as a shared library, which cannot be linked again.
        self.hosts = dict(zip(on_gpus, pipeline.host_code(source, compiles) if compiles else (), strict=True))
        code = {
            name: tuple(self.hosts[name].objects) if name in self.hosts else (built[name].artifacts["object"],)
            for name in ahead
        }
        entries = {objects: f"farm_entry_{number}" for number, objects in enumerate(dict.fromkeys(code.values()))}
        self.objects = [joined(objects, {self.signature["symbol"]: entry}) for objects, entry in entries.items()]
        for entry in entries.values():
            self.glue.add(f"declare hidden i32 @{entry}(ptr, ptr, ptr, ptr)")
        self.variants = [
            Variant(TARGETS[name], link.members[name], built[name], entries[code[name]] if name in code else None)
            for name in names
        ]

        def images(container: str) -> dict[str, bytes]:
            held = [name for name in on_gpus if TARGETS[name].backend.container == container]
            return {name: built[name].artifacts[TARGETS[name].backend.kind] for name in held}

        self.containers: list[Container] = []
        if in_fatbin := images("fatbin"):
            self.containers.append(fatbin(in_fatbin))
        if in_bundle := images("bundle"):
            self.containers.append(offload_bundle(in_bundle, self.triple))
        # A pointer to each container, by its name.
        self.embedded = {
            each.name: self.glue.data(each.data, f', section "{each.section}", align {each.alignment}')
            for each in self.containers
        }

    def geometry_table(self, variant: Variant) -> str:
        return self.glue.array("i64", [str(number) for geometry in variant.geometries for number in geometry])

    def object_exporting(self, symbol: str) -> bytes:
        return joined([self.glue.compiled(self.triple), *self.objects], {symbol: symbol})


def _preference(name: str) -> tuple[int, int, int, str]:
    """The newest architecture of the best kind first, and `sm_90a` before `sm_90`."""
    return TARGETS[name].backend.link_rank or 0, -int(re.sub(r"\D", "", name)), -len(name), name
