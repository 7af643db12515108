"""What a link is asked for: one kernel's targets, joined into one object."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from workers.spec.options import Options
from workers.spec.targets import TARGETS

# Stands where a shard has its target.
LINK = "link"
# From each artifact of a link to its file, for the kernel's identifier.
LINK_FILES = {
    "object": "farm_{}.o",
    "library": "libfarm_{}.so",
    "header": "farm_{}.h",
    "fatbin": "farm_{}.fatbin",
    "bundle": "farm_{}.hipfb",
}
# TensorFlow dropped the argument `max_supported_rank` from `tf_jit_compile`. The last is for releases that have it.
Interface = Literal["farm", "tensorflow", "tensorflow-max-rank"]
_VENDORS = {"cubin": "NVIDIA", "ptx": "NVIDIA", "hsaco": "AMD", "cpu": "CPU"}


class Link(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # Of the exported symbol. TensorFlow's interface goes by the entry's name instead.
    identifier: Annotated[str, Field(pattern=r"^[A-Za-z0-9_]*$")]
    interface: Interface = "farm"
    members: dict[str, Options]

    @model_validator(mode="after")
    def _can_be_one_object(self) -> Self:
        if not self.members or any(TARGETS[target].kind == "sim" for target in self.members):
            raise ValueError("a link needs a GPU or CPU target: the simulator runs only from Python")
        if len(triples := {options.keyed(TARGETS[name])["host_triple"] for name, options in self.members.items()}) > 1:
            raise ValueError(f"one object cannot be for both {' and '.join(sorted(triples))}: link each one's targets")
        vendors = {_VENDORS[TARGETS[target].kind] for target in self.members}
        if self.interface != "farm" and (len(vendors) > 1 or (vendors == {"CPU"} and len(self.members) > 1)):
            raise ValueError("an object for TensorFlow is for NVIDIA's GPUs, for AMD's, or for one CPU target")
        return self

    def keyed(self) -> dict[str, Any]:
        members = {name: options.keyed(TARGETS[name]) for name, options in self.members.items()}
        return {"identifier": self.identifier, "interface": self.interface, "members": members}


def read_settings(target: str, text: str) -> Options | Link:
    """What the index holds as a shard's options."""
    return (Link if target == LINK else Options).model_validate_json(text)
