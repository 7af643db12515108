"""Shards as a job holds them, and the links that join a kernel's shards into one library."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pydantic import ValidationError

from cache.keys import canonical_json, digest_of
from farm.errors import UsageError
from farm.spec.kernels import Kernel
from workers.spec.links import LINK, Interface, Link
from workers.spec.options import Options
from workers.spec.targets import TARGETS


def links_for(kernels: Iterable[tuple[str, Mapping[str, Options]]], interface: Interface) -> dict[str, Link]:
    """Describe a link for each kernel, given its name and its targets' options. The simulator's are left out."""
    links, kernel_by_identifier = {}, dict[str, str]()
    for name, shards in kernels:
        # Only our own interface names its C symbol after the kernel.
        identifier = re.sub(r"[^A-Za-z0-9_]", "_", name) if interface == "farm" else ""
        if identifier and (other := kernel_by_identifier.setdefault(identifier, name)) != name:
            raise UsageError(f"the kernels '{other}' and '{name}' would both be farm_kernel_{identifier}: rename one")
        members = {each: shards[each] for each in sorted(shards) if TARGETS[each].backend.variant_kind is not None}
        try:
            links[name] = Link(identifier=identifier, interface=interface, members=members)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UsageError(f"'{name}' cannot be linked: {reason}") from None
    return links


class ShardSpec(NamedTuple):
    """One kernel for one target, with its source given by digest."""

    kernel: str
    target: str
    source: str
    # A link has the target `link`, and is otherwise queued like any shard.
    options: Options | Link

    @property
    def keyed_options(self) -> str:
        """The canonical JSON of those options that go into this shard's key."""
        if isinstance(self.options, Link):
            return canonical_json(self.options.keyed())
        return _keyed_json(self.options, self.target)


@functools.lru_cache(maxsize=4096)
def _keyed_json(options: Options, target: str) -> str:
    return canonical_json(options.keyed(TARGETS[target]))


def link_specs(specs: Sequence[ShardSpec], interface: Interface) -> list[ShardSpec]:
    """Turn the shards of a build into one link shard for each kernel."""
    sources: dict[str, str] = {}
    members: dict[str, dict[str, Options]] = {}
    for kernel, target, source, options in specs:
        assert isinstance(options, Options)
        if sources.setdefault(kernel, source) != source or target in members.setdefault(kernel, {}):
            raise UsageError(f"two kernels are named '{kernel}': give each its own name")
        members[kernel][target] = options
    return [ShardSpec(name, LINK, sources[name], link) for name, link in links_for(members.items(), interface).items()]


def specs_of(kernels: Sequence[Kernel]) -> list[ShardSpec]:
    """List a shard for each target of each kernel."""
    digests = [digest_of(kernel.source) for kernel in kernels]
    return [
        ShardSpec(kernel.name, target, digest, options)
        for kernel, digest in zip(kernels, digests, strict=True)
        for target, options in kernel.shards.items()
    ]
