"""From a job's shards to the links that join them."""

import re
from collections.abc import Iterable, Mapping

from pydantic import ValidationError

from farm.errors import UsageError
from workers.spec.links import Interface, Link
from workers.spec.options import Options
from workers.spec.targets import TARGETS


def links_for(kernels: Iterable[tuple[str, Mapping[str, Options]]], interface: Interface) -> dict[str, Link]:
    """For each kernel's name and its targets' options. The simulator's targets are left out."""
    links, owners = {}, dict[str, str]()
    for name, shards in kernels:
        identifier = re.sub(r"[^A-Za-z0-9_]", "_", name) if interface == "farm" else ""
        if identifier and (other := owners.setdefault(identifier, name)) != name:
            raise UsageError(f"the kernels '{other}' and '{name}' would both be farm_kernel_{identifier}: rename one")
        members = {target: options for target, options in sorted(shards.items()) if TARGETS[target].kind != "sim"}
        try:
            links[name] = Link(identifier=identifier, interface=interface, members=members)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UsageError(f"'{name}' cannot be linked: {reason}") from None
    return links
