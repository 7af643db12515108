"""Links a kernel in another language than MLIR. It has no host code, so the result is only the vendors' containers."""

from typing import Any

from workers.linking.containers import fatbin, offload_bundle
from workers.spec.messages import Linking
from workers.spec.targets import TARGETS


def link_device_code(linking: Linking) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Return the link's artifacts, and the fields of its metadata that the members decide."""
    built = {name: linking.built[name] for name in sorted(linking.link.members)}
    first = next(iter(built.values())).metadata

    def images(container: str) -> dict[str, bytes]:
        backends = {name: TARGETS[name].backend for name in built}
        return {
            name: built[name].artifacts[each.kind] for name, each in backends.items() if each.container == container
        }

    containers = []
    if in_fatbin := images("fatbin"):
        containers.append(fatbin(in_fatbin))
    if in_bundle := images("bundle"):
        containers.append(offload_bundle(in_bundle, first["host_triple"]))
    functions = {name: outcome.metadata["device_functions"] for name, outcome in built.items()}
    metadata = {"language": first["language"], "ir": first["ir"], "targets": list(built), "device_functions": functions}
    return {each.name: each.data for each in containers}, metadata
