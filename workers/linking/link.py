"""Runs one link, in a compile process. It takes a source and its built targets, and returns the linked files."""

from typing import Any

from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.pipeline import Announce
from workers.compiler.tools.errors import ToolError
from workers.linking.device_code import link_device_code
from workers.linking.farm_interface import link_for_farm
from workers.linking.parts import Parts
from workers.linking.tensorflow_interface import link_for_tensorflow
from workers.spec.links import JIT_IDENTIFIER, LINK
from workers.spec.messages import LANGUAGE_CHECK, TOOLCHAIN_CHECK, Failure, Linking, Outcome
from workers.spec.toolchain import installation_digest, link_tools

METADATA_FORMAT = 1


def run(source: bytes, linking: Linking, announce: Announce) -> Outcome:
    """Link one kernel. A diagnostic or a tool's failure is returned in the outcome, and any other error is raised."""
    link = linking.link
    if linking.toolchain != installation_digest(link.language_name):
        # A worker that differs only in a language's tools goes on with its other work.
        stage = LANGUAGE_CHECK if link.language_name else TOOLCHAIN_CHECK
        message = "the installed compiler is not the one that this link was keyed for"
        return Outcome(failure=Failure(kind="fault", stage=stage, message=message, hint="Restart it."))
    # A link is a single stage, of the only request in its task.
    announce(LINK, [0])
    common: dict[str, Any] = {"format": METADATA_FORMAT, "target": LINK, "options": link.keyed()}
    common["toolchain"] = link_tools(link.language_name)
    try:
        if link.language_name:
            artifacts, described = link_device_code(linking)
            return Outcome(artifacts=artifacts, metadata=common | described)
        _check_values(linking)
        parts = Parts(source, linking)
        linked = (link_for_farm if link.interface == "farm" else link_for_tensorflow)(parts)
    except Diagnostic as error:
        return Outcome(failure=Failure(kind="diagnostic", stage=LINK, message=error.message, hint=error.hint))
    except ToolError as error:
        hint = "This is a fault of the linker. Please report it, with the source."
        return Outcome(failure=Failure(kind="fault", stage=LINK, message=str(error), hint=hint))
    metadata = common | {
        "symbol": linked.symbol,
        "targets": [variant.target.name for variant in parts.variants],
        "host_triple": parts.triple,
        "signature": parts.signature,
        "ir": parts.variants[0].built.metadata["ir"],
    }
    if linking.weights:
        metadata["weights"] = [weight.describe() for weight in linking.weights]
        metadata["embeds_weights"] = bool(linking.weight_data)
    containers = {each.name: each.data for each in parts.containers}
    return Outcome(artifacts=linked.artifacts | containers, metadata=metadata)


def _check_values(linking: Linking) -> None:
    """Refuse a weight that is only declared, except for `farm jit`, whose caller has loaded the values already."""
    is_for_jit = (linking.link.interface, linking.link.identifier) == ("farm", JIT_IDENTIFIER)
    for weight in linking.weights:
        if not (weight.digest or is_for_jit):
            raise Diagnostic(f"the weight '{weight.name}' has no values", "Link the source that defines it.")
