"""JAX's calling convention for `main`: the platforms that it was exported for, and the arguments that JAX dropped.

JAX keeps these facts outside the module. Here they become attributes of the module, so that the cache key covers them
and a text source can state them too:

    module attributes {farm.kept_arguments = [true, false], farm.platforms = ["cpu", "cuda"]} { ... }
"""

import itertools
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from workers.compiler.ir.core import Op, body_of
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.signature import functions_in

MAIN, _WRAPPED_MAIN = "main", "_wrapped_jax_export_main"
_PLATFORMS, _KEPT = "farm.platforms", "farm.kept_arguments"


@dataclass(frozen=True)
class Convention:
    # With several platforms, `main` takes a hidden first argument that is an index into this list.
    platforms: tuple[str, ...] = ()
    # JAX drops unused arguments. This says, for each argument of the Python function, whether `main` still takes it.
    kept: tuple[bool, ...] = ()

    def write(self, module: Op, ir: Any) -> None:
        """Store the convention in the module's attributes. `ir` is the `ir` module of the bindings that own `module`.

        A single platform is left out, and so is `kept` if nothing was dropped. The module then keeps the key of the
        same program without a convention, and is compiled for any target, whichever platform it was exported for.
        """
        with module.context:
            if len(self.platforms) > 1:
                module.attributes[_PLATFORMS] = ir.ArrayAttr.get([*map(ir.StringAttr.get, self.platforms)])
            if not all(self.kept):
                module.attributes[_KEPT] = ir.ArrayAttr.get([*map(ir.BoolAttr.get, self.kept)])

    @staticmethod
    def of(module: Op) -> "Convention":
        """Read the convention from the module's attributes."""
        return Convention(_items(module, _PLATFORMS, str, '"cpu", "cuda"'), _items(module, _KEPT, bool, "true, false"))

    @staticmethod
    def remove_arguments(module: Op, positions: Container[int], ir: Any) -> None:
        """Take arguments of `main` out of the module's record, as if the Python function had never had them.

        They are not marked as dropped, since a caller could then pass values for them that would be ignored.
        """
        if kept := Convention.of(module).kept:
            numbers = itertools.count()
            del module.attributes[_KEPT]
            remaining = (is_kept for is_kept in kept if not is_kept or next(numbers) not in positions)
            Convention(kept=tuple(remaining)).write(module, ir)

    def check(self, module: Op) -> None:
        """Raise a diagnostic if the module's `main` does not take the arguments that the convention says."""
        if not self.platforms and not self.kept:
            return
        hint = "Export the function again. Symbolic shapes need `jax.export`, and effects are not supported."
        if not (main := functions_in(module).get(MAIN)):
            raise Diagnostic("the module has a record of how to call `main`, but no `main`", hint, module.location)
        has_index = takes_platform_index(main)
        if len(self.platforms) > 1 and not has_index:
            message = f"the module is for {len(self.platforms)} platforms, but `main` takes no platform index"
            raise Diagnostic(message, hint, main.location)
        taken = len(main.attributes["function_type"].value.inputs) - (1 if has_index else 0)
        if self.kept and sum(self.kept) != taken:
            message = f"`main` takes {taken} arguments, but the record of kept arguments has {sum(self.kept)}"
            raise Diagnostic(message, hint, main.location)


def takes_platform_index(function: Op) -> bool:
    """Whether JAX has marked the function's first argument as the platform index."""
    if "arg_attrs" not in function.attributes:
        return False
    of_first: Any = next(iter(function.attributes["arg_attrs"]), {})
    return "jax.global_constant" in of_first and str(of_first["jax.global_constant"]) == '"_platform_index"'


def argument_names(module: Op) -> list[str]:
    """JAX's name for each argument of `main`, such as `params['w']`, or "". JAX gives them as the locations."""
    functions = functions_in(module)
    names = []
    for argument in body_of(functions[MAIN]).arguments:
        named: Any = argument
        # With symbolic shapes, `main` only checks them, and the function that it calls has the names.
        for use in argument.uses if _WRAPPED_MAIN in functions else ():
            if (call := use.owner.operation).name == "func.call" and call.attributes["callee"].value == _WRAPPED_MAIN:
                named = body_of(functions[_WRAPPED_MAIN]).arguments[use.operand_number]
        try:
            names.append(str(getattr(named.location, "name_str", "")))
        except UnicodeDecodeError:
            names.append("")
    return names


def describe_dropped(module: Op, entry: str) -> dict[str, Any]:
    """The `kept_arguments` field of the signature in a kernel's metadata, or nothing if JAX dropped no argument."""
    kept = Convention.of(module).kept
    return {"kept_arguments": list(kept)} if kept and entry == MAIN else {}


def _items(module: Op, name: str, kind: type, example: str) -> tuple[Any, ...]:
    """Read an array attribute whose items must be of one Python type. `example` is for the error's hint."""
    if name not in module.attributes:
        return ()
    try:
        items = tuple(item.value for item in module.attributes[name])
    except (AttributeError, TypeError, ValueError):
        items = ()
    if not items or not all(isinstance(item, kind) for item in items):
        raise Diagnostic(f"the attribute `{name}` is malformed", f"Write `{name} = [{example}]`.", module.location)
    return items
