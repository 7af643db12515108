"""The bind stage: reduces a module that JAX exported for several platforms to the code for one of them.

Such a module's `main` takes a hidden first argument, the index of the platform, and branches on it:

    func.func @main(%index: tensor<i32> {jax.global_constant = "_platform_index"}, %x: tensor<4xf32>) {
      %y = "stablehlo.case"(%index) ({ ...for the CPU... }, { ...for CUDA... })

Binding removes the argument of `main`, and replaces each such `case` with the ops of one branch. A callee that takes
the index keeps its argument, but the call goes to a copy that is bound in the same way.
"""

from dataclasses import dataclass

from workers.compiler.frontend.parse.jax_convention import MAIN, Convention, takes_platform_index
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import (
    Block,
    Op,
    TensorType,
    Value,
    body_of,
    defining_op,
    integers,
    ops_in,
    replace,
    symbol_of,
)
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.signature import functions_in
from workers.spec.targets import Target

_CALLS = {"func.call": "callee", "stablehlo.composite": "decomposition"}
_INDEX_TYPES = (TensorType("i32"), TensorType("i64"))


@dataclass(frozen=True)
class Binding:
    """The settings of the bind stage: the value to give the platform index."""

    index: int = 0
    # If the program branches on its platform and was not exported for the target's, this names it, for the error.
    missing: str | None = None


def binding_for(module: Op, target: Target, entry: str | None) -> Binding | None:
    """Choose the platform index for a target, or return None if the module has no index to bind.

    Only `main` is bound, so an `entry` that names another function gives None too. If the program never looks at the
    index, every target gets the same binding, so that they share the later stages.
    """
    platforms = Convention.of(module).platforms
    if not platforms or (entry or MAIN).removeprefix("@") != MAIN:
        return None
    functions = functions_in(module)
    if not takes_platform_index(functions[MAIN]):
        return None
    if not _reads_index(functions[MAIN], functions, set()):
        return Binding()
    for name in target.jax_platforms:
        if name in platforms:
            return Binding(platforms.index(name))
    return Binding(missing=target.jax_platforms[0])


def bind_platform(source: Op, binding: Binding) -> Op:
    """Return a copy of the module without its platform index.

    The other platforms' branches are removed, since they may hold custom calls that `legalize` would refuse.
    """
    module = front.copy_of(source)
    functions = functions_in(module)
    main = functions[MAIN]
    if binding.missing:
        made_for = ", ".join(Convention.of(module).platforms)
        message = f"the program depends on its platform, and was exported for {made_for}, not {binding.missing}"
        raise Diagnostic(message, f"Export it with '{binding.missing}' among its `platforms`.", main.location)
    if TensorType.of(body_of(main).arguments[0].type) not in _INDEX_TYPES:
        raise Diagnostic("the platform index is not a scalar", "Make it a tensor<i32>.", main.location)
    _IndexPropagator(functions).bind(main, binding.index)
    body_of(main).erase_argument(0)
    declared = main.attributes["function_type"].value
    main.attributes["function_type"] = front.function_type(list(declared.inputs)[1:], declared.results)
    main.attributes["arg_attrs"] = front.ir.ArrayAttr.get(list(main.attributes["arg_attrs"])[1:], front.context)
    return module


def _indexed_callee(op: Op, functions: dict[str, Op]) -> Op | None:
    """The function that `op` calls, if it is a call and that function takes a platform index."""
    callee = functions.get(op.attributes[_CALLS[op.name]].value) if op.name in _CALLS else None
    return callee if callee and takes_platform_index(callee) else None


def _reads_index(function: Op, functions: dict[str, Op], seen: set[str]) -> bool:
    """Whether the function, or one that it calls, uses its platform index for more than passing it to a callee."""
    if symbol_of(function) in seen:
        return False
    seen.add(symbol_of(function))
    for use in body_of(function).arguments[0].uses:
        callee = _indexed_callee(use.owner.operation, functions)
        # A callee's own index is its first argument. In any other position, this one is passed as ordinary data.
        if not callee or use.operand_number != 0 or _reads_index(callee, functions, seen):
            return True
    return False


class _IndexPropagator:
    """Propagates a constant platform index through calls and `stablehlo.case` ops.

    One export may call another that numbers its platforms differently, so a callee is copied for each index.
    """

    def __init__(self, functions: dict[str, Op]) -> None:
        self._functions = functions
        self._copied: set[str] = set()

    def bind(self, function: Op, index: int) -> None:
        block = body_of(function)
        argument = block.arguments[0]
        with front.at(ops_in(block)[0]), front.located(function.location):
            constant = front.value("stablehlo.constant", [], argument.type, value=f"dense<{index}> : {argument.type}")
        argument.replace_all_uses_with(constant)
        self._propagate(block)

    def _propagate(self, block: Block) -> None:
        for op in ops_in(block):
            callee = _indexed_callee(op, self._functions)
            index = _known_index(op.operands[0]) if callee or op.name == "stablehlo.case" else None
            if index is None:
                for inner in [inner for region in op.regions for inner in region.blocks]:
                    self._propagate(inner)
            elif callee:
                op.attributes[_CALLS[op.name]] = front.ir.FlatSymbolRefAttr.get(
                    self._bound_copy(callee, index), front.context
                )
            else:
                # StableHLO runs the last branch for an index that is out of range.
                self._keep_branch(op, index if 0 <= index < len(op.regions) else len(op.regions) - 1)

    def _keep_branch(self, case: Op, position: int) -> None:
        self._propagate(branch := case.regions[position].blocks[0])
        *ops, terminator = ops_in(branch)
        for op in ops:
            op.move_before(case)
        replace(case, list(terminator.operands))

    def _bound_copy(self, function: Op, index: int) -> str:
        """The name of a copy of the function that is bound to this index."""
        name = f"{symbol_of(function)} on platform {index}"
        if name not in self._copied:
            self._copied.add(name)
            with front.at(function):
                copy = front.clone(function)
            copy.attributes["sym_name"] = front.string(name)
            self.bind(copy, index)
        return name


def _known_index(value: Value) -> int | None:
    """The value of a scalar integer constant, seen through conversions, or None for any other value."""
    op = defining_op(value)
    if op is None or TensorType.of(value.type) not in _INDEX_TYPES:
        return None
    if op.name == "stablehlo.constant" and isinstance(op.attributes["value"], front.ir.DenseIntElementsAttr):
        return integers(op.attributes["value"])[0]
    converted = _known_index(op.operands[0]) if op.name == "stablehlo.convert" else None
    # A conversion to i32 would change a larger number.
    return converted if converted is not None and abs(converted) < 2**31 else None
