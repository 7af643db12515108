"""A kernel as the `FarmKernel` of farm.h, with its header."""

import zlib
from typing import Any

from cache.keys import canonical_json
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.tools import native
from workers.linking.parts import Parts, Variant

KERNEL_MAGIC = int.from_bytes(b"FARMKERN", "little")
KERNEL_VERSION = RECIPE_FORMAT = 1
ELEMENT_BYTES = {element.dtype: element.bytes for element in ELEMENTS.values()}
_SLOT = "{ ptr, i64, i64 }"
_VARIANT = "{ ptr, i64, ptr, ptr, ptr, i64, i64, i64, ptr }"
_KERNEL = "{ i64, i64, ptr, i64, i64, ptr, i64, ptr, ptr, i64 }"

_HEADER = """/* Written by kernel-farm, for {targets}.
 *
{tensors}
 */
#ifndef FARM_KERNEL_{identifier}_H
#define FARM_KERNEL_{identifier}_H

#include "farm.h"

#ifdef __cplusplus
extern "C" {{
#endif

extern const FarmKernel {symbol};

#ifdef __cplusplus
}}
#endif
#endif
"""


def link_for_farm(parts: Parts) -> tuple[str, dict[str, bytes]]:
    """The exported symbol, and the artifacts."""
    glue, identifier = parts.glue, parts.link.identifier
    symbol, signature = f"farm_kernel_{identifier}", parts.signature
    slots = [
        f"{{ {glue.text(each['dtype'])}, i64 {ELEMENT_BYTES[each['dtype']]}, i64 {each.get('donated_to', -1)} }}"
        for each in (*signature["arguments"], *signature["results"])
    ]
    variants = [_variant(parts, variant) for variant in parts.variants]
    recipe = _recipe(parts)
    fields = [
        f"i64 {KERNEL_MAGIC}, i64 {KERNEL_VERSION}",
        glue.text(identifier),
        f"i64 {len(signature['arguments'])}, i64 {len(signature['results'])}",
        glue.array(_SLOT, slots),
        f"i64 {len(variants)}",
        glue.array(_VARIANT, variants),
        glue.text(recipe) if recipe else "ptr null",
        f"i64 {len(recipe)}",
    ]
    glue.add(f"@{symbol} = constant {_KERNEL} {{ {', '.join(fields)} }}")
    object_file = parts.object_exporting(symbol)
    computes = any(variant.target.cpu for variant in parts.variants)
    return symbol, {
        "object": object_file,
        "library": native.shared_library([object_file], parts.triple, computes=computes),
        "header": _header(parts, symbol).encode(),
    }


def _variant(parts: Parts, variant: Variant) -> str:
    name, image = variant.target.name, "ptr null, i64 0, i64 0"
    for container in parts.containers:
        if name in container.places:
            start, size = container.places[name]
            checksum = zlib.crc32(container.data[start : start + size])
            image = f"ptr getelementptr (i8, {parts.embedded[container.name]}, i64 {start}), i64 {size}, i64 {checksum}"
    workspace = variant.built.metadata["workspace_bytes"]
    functions = [
        parts.glue.text(each["name"]).removeprefix("ptr ") for each in variant.built.metadata["device_functions"]
    ]
    fields = [
        parts.glue.text(name),
        f"i64 {variant.target.backend.link_rank}",
        f"ptr @{variant.entry}" if variant.entry else "ptr null",
        parts.geometry_table(variant),
        image,
        f"i64 {-1 if workspace is None else workspace}",
        parts.glue.array("ptr", [*functions, "null"]),
    ]
    return f"{{ {', '.join(fields)} }}"


def _recipe(parts: Parts) -> str:
    """What `farm jit` reads, if any call may need it."""
    if not (later := [each for each in parts.variants if "mlir" in each.built.artifacts]):
        return ""
    options = {each.target.name: each.options.model_dump(mode="json", exclude_defaults=True) for each in later}
    source = later[0].built.artifacts["mlir"].decode()
    return canonical_json({"format": RECIPE_FORMAT, "source": source, "options": options})


def _header(parts: Parts, symbol: str) -> str:
    def spelled(tensor: dict[str, Any]) -> str:
        sizes = ["*"] if tensor["shape"] is None else ["?" if size is None else str(size) for size in tensor["shape"]]
        donation = f", donated to result {tensor['donated_to']}" if "donated_to" in tensor else ""
        return f"{tensor['dtype']}[{', '.join(sizes)}]{donation}"

    tensors = [
        f" * {side} {number}: {spelled(tensor)}"
        for side in ("argument", "result")
        for number, tensor in enumerate(parts.signature[f"{side}s"])
    ]
    targets = ", ".join(variant.target.name for variant in parts.variants)
    return _HEADER.format(targets=targets, tensors="\n".join(tensors), identifier=parts.link.identifier, symbol=symbol)
