"""Links a kernel for farm.h. Its object exports one `FarmKernel`, whose layout is in `kernel_record.py`."""

import zlib
from typing import Any

from cache.keys import canonical_json
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.tools import native
from workers.linking.kernel_record import (
    FIRST_VERSION,
    KERNEL,
    MAGIC,
    SHARED_MEMORY_VERSION,
    TENSOR_INFO,
    VARIANT,
    WEIGHT_INFO,
    WEIGHTS_VERSION,
)
from workers.linking.objects import Linked
from workers.linking.parts import Parts, Variant
from workers.spec.weights import Weight

RECIPE_FORMAT = 1
ELEMENT_BYTES = {element.dtype: element.bytes for element in ELEMENTS.values()}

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


def link_for_farm(parts: Parts) -> Linked:
    """Return an object and a shared library that export the kernel's record, and a header that declares it."""
    symbol = f"farm_kernel_{parts.link.identifier}"
    parts.glue.add(f"@{symbol} = constant {_kernel_record(parts)}")
    object_file = parts.object_exporting(symbol)
    computes = any(variant.target.cpu for variant in parts.variants)
    library = native.shared_library([object_file], parts.triple, computes=computes)
    return Linked(symbol, {"object": object_file, "library": library, "header": _header(parts, symbol).encode()})


def _kernel_record(parts: Parts) -> str:
    """Return the record's LLVM type and value."""
    glue, signature = parts.glue, parts.signature
    tensors = [
        TENSOR_INFO.llvm_constant(
            dtype=glue.text(each["dtype"]),
            element_bytes=ELEMENT_BYTES[each["dtype"]],
            donated_to=each.get("donated_to", -1),
        )
        for each in (*signature["arguments"], *signature["results"])
    ]
    variants = [_variant_record(parts, variant) for variant in parts.variants]
    recipe = _recipe(parts)
    fields: dict[str, str | int] = {
        "magic": int.from_bytes(MAGIC, "little"),
        "name": glue.text(parts.link.identifier),
        "argument_count": len(signature["arguments"]),
        "result_count": len(signature["results"]),
        "tensors": glue.array(TENSOR_INFO.llvm_type, tensors),
        "variant_count": len(variants),
        "variants": glue.array(VARIANT.llvm_type, variants),
        "recipe": glue.text(recipe) if recipe else "null",
        "recipe_bytes": len(recipe),
    }
    # The record has the lowest version that can describe it, so that an older farm.c can still load it.
    version, layout = FIRST_VERSION, KERNEL.before("dynamic_shared_memory")
    if parts.weights or any(size for variant in parts.variants for size in variant.dynamic_shared_memory):
        version, layout = SHARED_MEMORY_VERSION, KERNEL.before("weight_count")
        sizes = [glue.array("i64", variant.dynamic_shared_memory) for variant in parts.variants]
        fields["dynamic_shared_memory"] = glue.array("ptr", sizes)
    if parts.weights:
        version, layout = WEIGHTS_VERSION, KERNEL
        fields["weight_count"] = len(parts.weights)
        fields["weights"] = glue.array(WEIGHT_INFO.llvm_type, [_weight_record(parts, each) for each in parts.weights])
    return f"{layout.llvm_type} {layout.llvm_constant(version=version, **fields)}"


def _weight_record(parts: Parts, weight: Weight) -> str:
    return WEIGHT_INFO.llvm_constant(
        name=parts.glue.text(weight.name),
        sha256=parts.glue.text(weight.digest) if weight.digest else "null",
        bytes=weight.size,
        data=parts.weight_constant(weight),
    )


def _variant_record(parts: Parts, variant: Variant) -> str:
    """Return one target's record. A CPU target has no image, and nor has one that is compiled at its first call."""
    name, metadata = variant.target.name, variant.built.metadata
    image, image_bytes, checksum = "null", 0, 0
    for container in parts.containers:
        if extent := container.extents.get(name):
            image = f"getelementptr (i8, ptr {parts.embedded[container.name]}, i64 {extent.offset})"
            image_bytes, checksum = extent.size, zlib.crc32(container.data[extent.offset : extent.offset + extent.size])
    functions = [parts.glue.text(each["name"]) for each in metadata["device_functions"]]
    return VARIANT.llvm_constant(
        target=parts.glue.text(name),
        kind=variant.kind_code,
        entry=f"@{variant.entry_symbol}" if variant.entry_symbol else "null",
        geometries=parts.geometry_table(variant),
        image=image,
        image_bytes=image_bytes,
        image_crc32=checksum,
        workspace_bytes=-1 if metadata["workspace_bytes"] is None else metadata["workspace_bytes"],
        functions=parts.glue.array("ptr", [*functions, "null"]),
    )


def _recipe(parts: Parts) -> str:
    """Return the IR and the options that `farm jit` needs, as JSON, or an empty string if no call can need them."""
    # A build keeps its IR only if it is compiled at its calls, or leaves its 64-bit variant until one needs it.
    if not (with_ir := [each for each in parts.variants if "mlir" in each.built.artifacts]):
        return ""
    options = {each.target.name: each.options.model_dump(mode="json", exclude_defaults=True) for each in with_ir}
    source = with_ir[0].built.artifacts["mlir"].decode()
    return canonical_json({"format": RECIPE_FORMAT, "source": source, "options": options})


def _header(parts: Parts, symbol: str) -> str:
    """Return farm_NAME.h, whose opening comment gives the kernel's signature."""

    def spelled(tensor: dict[str, Any]) -> str:
        sizes = ["*"] if tensor["shape"] is None else ["?" if size is None else str(size) for size in tensor["shape"]]
        donation = f", donated to result {tensor['donated_to']}" if "donated_to" in tensor else ""
        return f"{tensor['dtype']}[{', '.join(sizes)}]{donation}"

    tensors = [
        f" * {side} {number}: {spelled(tensor)}"
        for side in ("argument", "result")
        for number, tensor in enumerate(parts.signature[f"{side}s"])
    ]
    if parts.weights and not parts.weight_data:
        size = sum(weight.size for weight in parts.weights)
        tensors += [" *", f" * Its {size:,} bytes of weights are in files, which farm_load reads."]
    targets = ", ".join(variant.target.name for variant in parts.variants)
    return _HEADER.format(targets=targets, tensors="\n".join(tensors), identifier=parts.link.identifier, symbol=symbol)
