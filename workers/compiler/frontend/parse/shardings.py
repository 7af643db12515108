"""Removes a module's shardings over one device, which have no effect, and refuses those over several.

JAX writes shardings even for one device, as attributes, as Shardy (`sdy`) ops and as custom calls:

    %y = sdy.sharding_constraint %x <@mesh, [{}]> : tensor<4xf32>    is removed, and the users of %y take %x

A collective over device 0 alone is removed likewise, and `partition_id` and `replica_id` become 0 if the module states
its number of devices. Any other collective stays, and `legalize` refuses it as an unsupported op.
"""

import math
import re
from collections.abc import Sequence

from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Attribute, Location, Op, Value, body_of, ops_in, replace, walk
from workers.compiler.ir.diagnostics import Diagnostic

_ATTRIBUTES = ("sdy.sharding", "sdy.sharding_rule", "mhlo.sharding")
_DECLARATIONS = ("sdy.mesh", "sdy.sharding_group")
_IDENTITIES = ("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "sdy.data_flow_edge")
_WRAPPERS = ("sdy.manual_computation", "sdy.named_computation")
_IDENTITY_CALLS = (
    *("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "LayoutConstraint", "annotate_device_placement"),
    *("xla.sdy.FuncResultSharding", "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"),
)
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter")
# This maps each op that asks for the current device's number to the module attribute that counts the devices.
_DEVICE_NUMBERS = {"partition_id": "mhlo.num_partitions", "replica_id": "mhlo.num_replicas"}
# A source that has none of these words needs no walk over its ops. Bytecode holds names as plain text too.
_MENTIONS = [word.encode() for word in ("sdy", "mhlo.sharding", *_IDENTITY_CALLS, *_COLLECTIVES, *_DEVICE_NUMBERS)]
_DEVICE_LISTS = re.compile(r"mesh<\[([^\]]*)\]|devices=\[([^\]]*)\]")


def require_one_device(count: int, what: str, location: Location | None = None) -> None:
    """Raise a diagnostic if `count` is more than one. `what` is the subject of its message."""
    if count > 1:
        hint = "A kernel runs on one device: lower the function without shardings, or compile the part for one device."
        raise Diagnostic(f"{what} spans {count} devices", hint, location)


def drop_shardings(module: Op, source: bytes) -> None:
    """Remove the shardings in place. `source` is what the module was parsed from."""
    if any(word in source for word in _MENTIONS):
        # Children are visited before their parents, since a wrapper's body is moved out of it.
        for op in reversed(list(walk(module))):
            _drop_from(op, module)
    for name in _DEVICE_NUMBERS.values():
        if name in module.attributes and isinstance(module.attributes[name], front.ir.IntegerAttr):
            require_one_device(module.attributes[name].value, f"the module, by its `{name}`,", module.location)


def _drop_from(op: Op, module: Op) -> None:
    for name in _ATTRIBUTES:
        if name in op.attributes:
            _check_device_count(op.attributes[name], op)
            del op.attributes[name]
    if op.name == "func.func":
        _drop_from_signature(op)
    elif op.name in (*_DECLARATIONS, *_IDENTITIES, *_WRAPPERS):
        for name in op.attributes:
            _check_device_count(op.attributes[name], op)
        if op.name in _WRAPPERS:
            _unwrap(op)
        else:
            replace(op, [] if op.name in _DECLARATIONS else list(op.operands))
    elif op.name.endswith("hlo.custom_call") and op.attributes["call_target_name"].value in _IDENTITY_CALLS:
        _require_unsplit(op, op.operands, op.results)
        replace(op, list(op.operands))
    elif (name := op.name.removeprefix("stablehlo.")) in _COLLECTIVES and _is_over_one_device(op):
        replace(op, list(op.operands))
    elif op.name.startswith("stablehlo.") and name in _DEVICE_NUMBERS and _DEVICE_NUMBERS[name] in module.attributes:
        # `drop_shardings` goes on to refuse the module if that attribute counts more than one device.
        with front.at(op), front.located(op.location):
            replace(op, [front.value("stablehlo.constant", [], "tensor<ui32>", value="dense<0> : tensor<ui32>")])


def _is_over_one_device(collective: Op) -> bool:
    """Whether the collective's only group is device 0, so that it returns its operands."""
    keeps_types = [each.type for each in collective.operands] == [each.type for each in collective.results]
    groups = collective.attributes["replica_groups"] if collective.name.startswith("stablehlo.") else None
    return keeps_types and str(groups) == "dense<0> : tensor<1x1xi64>"


def _drop_from_signature(function: Op) -> None:
    for side in ("arg_attrs", "res_attrs"):
        if side not in function.attributes:
            continue
        remaining = []
        for dictionary in function.attributes[side]:
            named = {each.name: each.attr for each in dictionary}
            for name in named.keys() & _ATTRIBUTES:
                _check_device_count(named.pop(name), function)
            remaining.append(front.ir.DictAttr.get(named, front.context))
        function.attributes[side] = front.ir.ArrayAttr.get(remaining, front.context)


def _unwrap(wrapper: Op) -> None:
    """Replace a `manual_computation` or a `named_computation` with the ops of its body."""
    block = body_of(wrapper)
    _require_unsplit(wrapper, wrapper.operands, block.arguments)
    for argument, operand in zip(block.arguments, wrapper.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *ops, terminator = ops_in(block)
    _require_unsplit(wrapper, terminator.operands, wrapper.results)
    for op in ops:
        op.move_before(wrapper)
    replace(wrapper, list(terminator.operands))


def _require_unsplit(op: Op, before: Sequence[Value], after: Sequence[Value]) -> None:
    if [value.type for value in before] != [value.type for value in after]:
        hint = "A kernel runs on one device: lower the function without shardings."
        raise Diagnostic(f"'{op.name}' splits a tensor between devices", hint, op.location)


def _check_device_count(attribute: Attribute, op: Op) -> None:
    """Refuse a mesh or a sharding of several devices. Shardy writes `mesh<["x"=2, "y"=4]>`, and XLA `devices=[2,4]`."""
    for axes, tiles in _DEVICE_LISTS.findall(str(attribute)):
        sizes = re.findall(r'"=(\d+)', axes) + re.findall(r"\d+", tiles)
        require_one_device(math.prod(map(int, sizes)), "this mesh" if axes else "this sharding", op.location)
