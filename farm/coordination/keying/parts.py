"""Says what goes into a shard's key, and into the two keys over a source's exact bytes."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from cache.keys import canonical_json, digest_of, key_of
from workers.spec.links import LINK, Link, parse_shard_options
from workers.spec.messages import Failure, language_refusal
from workers.spec.targets import TARGETS
from workers.spec.toolchain import installation_digest, parser_digest, toolchain_digest
from workers.spec.weights import weights_part


def parts_of(ir: str, target: str, options: str) -> dict[str, str]:
    """Return the parts of a program's key, which are everything that its bytes depend on. Weights add one more.

    `ir` is the digest of the canonical IR, or of the source itself if that is not MLIR, and `options` is canonical
    JSON. The kernel's name and folder are not parts, except that a link's options hold the C identifier that is made
    from the name.
    """
    return {"ir": ir, **_settings_parts(target, options)}


@functools.lru_cache(maxsize=4096)
def _settings_parts(target: str, options: str) -> Mapping[str, str]:
    return {"options": digest_of(options.encode()), "target": target, "toolchain": _toolchain(target, options)}


def _toolchain(target: str, options: str) -> str:
    if target == LINK:
        return installation_digest(language_in(options))
    return toolchain_digest(TARGETS[target], emulated=_emulates(options), language=language_in(options))


@functools.lru_cache(maxsize=4096)
def language_in(options: str) -> str:
    """Return the name of the language in a shard's or a link's options, which is empty for MLIR."""
    given = json.loads(options)
    first = next(iter(given["members"].values())) if "members" in given else given
    return str(first["language"]["name"]) if first.get("language") else ""


def refusal_in(target: str, options: str) -> Failure | None:
    """Return why a shard or a link in another language than MLIR fails before it is queued, if it does."""
    parsed = parse_shard_options(target, options)
    members = parsed.members if isinstance(parsed, Link) else {target: parsed}
    refusals = (
        language_refusal(each.language, TARGETS[at], "the farm") for at, each in members.items() if each.language
    )
    return next(filter(None, refusals), None)


@functools.lru_cache(maxsize=4096)
def _emulates(options: str) -> bool:
    return bool(json.loads(options).get("emulate"))


def member_parts(ir: str, link: Link) -> dict[str, dict[str, str]]:
    """Return the parts of the key of each program that a link joins, by target."""
    return {name: parts_of(ir, name, canonical_json(options)) for name, options in link.keyed()["members"].items()}


def parts_in(metadata: Mapping[str, Any], artifacts: Mapping[str, str]) -> dict[str, str]:
    """Work out the parts of a result's key from its metadata and its artifacts' digests."""
    return {
        "ir": metadata["ir"],
        "options": digest_of(canonical_json(metadata["options"]).encode()),
        "target": metadata["target"],
        "toolchain": key_of(metadata["toolchain"]),
    } | weights_part(artifacts)


def canonical_form_key(source: str) -> str:
    """Return the key under which the digest of a source's canonical IR, or its syntax error, is remembered."""
    return key_of({"source": source, "parser": parser_digest()})


def diagnostic_key(source: str, target: str, options: str) -> str:
    """Return the key under which a shard's diagnostic is remembered. It covers the source's exact bytes."""
    # The part `ir` is left empty, since the source's bytes decide it.
    return key_of({**parts_of("", target, options), "source": source})
