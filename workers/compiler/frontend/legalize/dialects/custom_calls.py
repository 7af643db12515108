"""`custom_call`: JAX's own forms of ops, and calls of functions that the user registers."""

import json
from collections.abc import Mapping
from typing import Any

from workers.compiler.frontend.legalize.deferred_ops import carried_over
from workers.compiler.frontend.legalize.dialects.xla_only_calls import advice_for
from workers.compiler.frontend.legalize.source_op import SourceOp
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, body_of, integers

# What JAX writes where a size is symbolic, and how many operands each has for each result and besides.
_DYNAMIC_FORMS = {
    "stablehlo.dynamic_reduce_window": (2, 5),
    "stablehlo.dynamic_rng_bit_generator": (0, 2),
    "stablehlo.dynamic_top_k": (0, 2),
}


def target_of(op: Op) -> str:
    return str(op.attributes["call_target_name"].value)


def called_by(op: Op) -> list[str]:
    return [symbol.value for symbol in _listed(op, "called_computations")]


def refusal(op: Op, functions: Mapping[str, Op]) -> str | None:
    """What to do in its place, if this call cannot be compiled."""
    target, called = target_of(op), called_by(op)
    if advice := advice_for(target):
        return advice
    if target == "shape_assertion":
        is_sound = bool(len(op.operands)) and not len(op.results)
    elif form := _DYNAMIC_FORMS.get(target):
        is_sound = (
            len(op.operands) == form[0] * len(op.results) + form[1]
            and len(called) == bool(form[0])
            and all(name in functions for name in called)
        )
    else:
        is_sound = not called and not target.startswith("stablehlo.") and "\0" not in target
        for layout in map(integers, (*_listed(op, "operand_layouts"), *_listed(op, "result_layouts"))):
            if is_sound and layout != sorted(layout, reverse=True):
                return f"It asks for the layout {layout}, and a registered function gets row-major arrays."
    return None if is_sound else "Leave the call outside the kernel."


def custom_call(source: SourceOp) -> list[Any]:
    """One that has no `refusal`."""
    target = target_of(source.op)
    if target == "shape_assertion":
        message = source.attribute("error_message") or front.string("a shape assertion failed")
        front.op("farm.assert", source.operands, message=message)
        return []
    if target in _DYNAMIC_FORMS:
        return carried_over(source, target, [body_of(source.functions[name]) for name in called_by(source.op)])
    return carried_over(
        source, "stablehlo.custom_call", target=front.string(target), config=front.string(_config(source))
    )


def _listed(op: Op, name: str) -> list[Any]:
    return list(op.attributes[name]) if name in op.attributes else []


def _config(source: SourceOp) -> str:
    """As a JSON object. Opaque text is its member `config`."""

    def plain(attribute: Any) -> Any:
        if isinstance(attribute, front.ir.DictAttr):
            return {named.name: plain(named.attr) for named in attribute}
        if isinstance(attribute, front.ir.StringAttr):
            return attribute.value_bytes.decode(errors="surrogateescape")
        if isinstance(attribute, front.ir.IntegerAttr | front.ir.FloatAttr | front.ir.BoolAttr):
            return attribute.value
        if isinstance(attribute, int | float):
            return attribute
        if str(attribute).startswith(("array<", "[")):
            return [plain(item) for item in attribute]
        raise source.error(f"has the setting {str(attribute)[:80]}", "Give numbers, booleans, text and arrays of them.")

    given = source.attribute("mhlo.backend_config") or source.attribute("backend_config")
    config = plain(given) if given is not None else ""
    return json.dumps(config if isinstance(config, dict) else {"config": config} if config else {})
