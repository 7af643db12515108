"""What goes into a shard's keys."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from cache.keys import canonical_json, digest_of, key_of
from workers.spec.links import LINK, Link
from workers.spec.targets import TARGETS
from workers.spec.toolchain import installation_digest, parser_digest, toolchain_digest


def parts_of(ir: str, target: str, options: str) -> dict[str, str]:
    """Everything that the bytes depend on. The kernel's name and its folder are not among them."""
    return {
        "ir": ir,
        "options": digest_of(options.encode()),
        "target": target,
        "toolchain": _toolchain(target, options),
    }


def _toolchain(target: str, options: str) -> str:
    if target == LINK:
        return installation_digest()
    return toolchain_digest(TARGETS[target], emulated=_emulates(options))


@functools.lru_cache(maxsize=4096)
def _emulates(options: str) -> bool:
    return bool(json.loads(options).get("emulate"))


def member_parts(ir: str, link: Link) -> dict[str, dict[str, str]]:
    """Of the shards that a link joins, by target."""
    return {name: parts_of(ir, name, canonical_json(options)) for name, options in link.keyed()["members"].items()}


def parts_in(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Those of the key that a result says it was built for."""
    return {
        "ir": metadata["ir"],
        "options": digest_of(canonical_json(metadata["options"]).encode()),
        "target": metadata["target"],
        "toolchain": key_of(metadata["toolchain"]),
    }


def canonical_form_key(source: str) -> str:
    return key_of({"source": source, "parser": parser_digest()})


def diagnostic_key(source: str, target: str, options: str) -> str:
    """Like a shard's key, over the source's exact bytes."""
    return key_of({**parts_of("", target, options), "source": source})
