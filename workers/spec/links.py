"""The request for a link, which joins the builds of one kernel for several targets into one object file."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from workers.spec.options import Options
from workers.spec.targets import TARGETS

# A link is queued and stored like a shard, with this in place of a target's name.
LINK = "link"
# This is the file name of each artifact of a link. The kernel's identifier fills the gap.
LINK_FILES = {
    "object": "farm_{}.o",
    "library": "libfarm_{}.so",
    "header": "farm_{}.h",
    "fatbin": "farm_{}.fatbin",
    "bundle": "farm_{}.hipfb",
}
# TensorFlow dropped the argument `max_supported_rank` from `tf_jit_compile`.
# "tensorflow-max-rank" is for the releases that still take it, and "tensorflow" is for the later ones.
Interface = Literal["farm", "tensorflow", "tensorflow-max-rank"]
# `farm jit` links under this identifier, since farm.c looks for farm_kernel_jit in what that prints.
JIT_IDENTIFIER = "jit"
# An object holds its weights if they total at most this many bytes, so that a small program is one file to ship.
_EMBEDDED_BYTES = 8 << 20
# This is the limit where no files can go with the object: for TensorFlow, and in the output of `farm jit`.
_EMBEDDED_BYTES_WITHOUT_FILES = 64 << 20


class Link(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # The exported symbol is farm_kernel_IDENTIFIER. TensorFlow's interface goes by the entry's name instead.
    identifier: Annotated[str, Field(pattern=r"^[A-Za-z0-9_]*$")]
    interface: Interface = "farm"
    # These are the options of each target, by its name.
    members: dict[str, Options]

    @field_validator("members")
    @classmethod
    def _keyed_options_only(cls, members: dict[str, Options]) -> dict[str, Options]:
        """The linker writes options into the object, so it must not see one that the key leaves out."""
        return {name: options.for_target(TARGETS[name]) for name, options in members.items()}

    @model_validator(mode="after")
    def _can_be_one_object(self) -> Self:
        backends = [TARGETS[name].backend for name in self.members]
        if not backends or any(backend.variant_kind is None for backend in backends):
            raise ValueError("a link needs a GPU or CPU target: the simulator runs only from Python")
        if len(triples := {each.host_triple for each in self.members.values() if not each.language}) > 1:
            raise ValueError(f"one object cannot be for both {' and '.join(sorted(triples))}: link each one's targets")
        if len({options.language_name for options in self.members.values()}) > 1:
            raise ValueError("its targets are in different languages")
        if self.language_name and (self.interface != "farm" or not all(each.container for each in backends)):
            raise ValueError("device code has no host code, so it links only into fat binaries for GPUs")
        # TensorFlow's runtime can choose only among the images in one container.
        share_a_container = all(each.container and each.container == backends[0].container for each in backends)
        if self.interface != "farm" and len(backends) > 1 and not share_a_container:
            raise ValueError("an object for TensorFlow is for NVIDIA's GPUs, for AMD's, or for one CPU target")
        return self

    @property
    def language_name(self) -> str:
        """The members' language, which is empty for MLIR."""
        return next(iter(self.members.values())).language_name

    @property
    def max_embedded_bytes(self) -> int:
        """The weights go into the object if the distinct ones total at most this."""
        has_files = self.interface == "farm" and self.identifier != JIT_IDENTIFIER
        return _EMBEDDED_BYTES if has_files else _EMBEDDED_BYTES_WITHOUT_FILES

    def keyed(self) -> dict[str, Any]:
        """Return the options part of the link's key."""
        members = {name: options.keyed(TARGETS[name]) for name, options in self.members.items()}
        return {"identifier": self.identifier, "interface": self.interface, "members": members}


def files_of(options: Options | Link) -> set[str]:
    """Return the digests of the blobs that a shard reads beside its source."""
    members = options.members.values() if isinstance(options, Link) else [options]
    return {digest for each in members if each.language for digest in each.language.files.values()}


def parse_shard_options(target: str, text: str) -> Options | Link:
    """Parse the JSON that the index holds as a shard's options, which is a `Link` if the shard is a link."""
    return (Link if target == LINK else Options).model_validate_json(text)
