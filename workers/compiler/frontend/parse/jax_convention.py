"""What JAX knows about calling `main` and leaves out of the module.

It is kept in attributes of the module, which makes it part of the canonical form, and lets plain text carry it too.
"""

from dataclasses import dataclass
from typing import Any

from workers.compiler.ir.core import Op
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.signature import functions_in

MAIN = "main"
_PLATFORMS, _KEPT = "farm.platforms", "farm.kept_arguments"


@dataclass(frozen=True)
class Convention:
    # In the order that the hidden first argument counts them.
    platforms: tuple[str, ...] = ()
    # For each argument of the Python function, whether `main` still takes it.
    kept: tuple[bool, ...] = ()

    def write(self, module: Op, ir: Any) -> None:
        """`ir` is the module's own MLIR. What changes nothing is left out, so that it splits no key."""
        with module.context:
            if len(self.platforms) > 1:
                module.attributes[_PLATFORMS] = ir.ArrayAttr.get([*map(ir.StringAttr.get, self.platforms)])
            if not all(self.kept):
                module.attributes[_KEPT] = ir.ArrayAttr.get([*map(ir.BoolAttr.get, self.kept)])

    @staticmethod
    def of(module: Op) -> "Convention":
        return Convention(_items(module, _PLATFORMS, str, '"cpu", "cuda"'), _items(module, _KEPT, bool, "true, false"))

    def check(self, module: Op) -> None:
        if not self.platforms and not self.kept:
            return
        hint = "Export the function again. Symbolic shapes need `jax.export`, and effects are not supported."
        if not (main := functions_in(module).get(MAIN)):
            raise Diagnostic("the module has a record of how to call `main`, but no `main`", hint, module.location)
        hidden = takes_platform_index(main)
        if len(self.platforms) > 1 and not hidden:
            message = f"the module is for {len(self.platforms)} platforms, but `main` takes no platform index"
            raise Diagnostic(message, hint, main.location)
        taken = len(main.attributes["function_type"].value.inputs) - hidden
        if self.kept and sum(self.kept) != taken:
            message = f"`main` takes {taken} arguments, but the record of kept arguments has {sum(self.kept)}"
            raise Diagnostic(message, hint, main.location)


def takes_platform_index(function: Op) -> bool:
    first: Any = next(iter(function.attributes["arg_attrs"]), {}) if "arg_attrs" in function.attributes else {}
    return "jax.global_constant" in first and str(first["jax.global_constant"]) == '"_platform_index"'


def describe_dropped(module: Op, entry: str) -> dict[str, Any]:
    """For the signature in a kernel's metadata."""
    kept = Convention.of(module).kept
    return {"kept_arguments": list(kept)} if kept and entry == MAIN else {}


def _items(module: Op, name: str, kind: type, example: str) -> tuple[Any, ...]:
    if name not in module.attributes:
        return ()
    try:
        items = tuple(item.value for item in module.attributes[name])
    except (AttributeError, TypeError, ValueError):
        items = ()
    if not items or not all(isinstance(item, kind) for item in items):
        raise Diagnostic(f"the attribute `{name}` is malformed", f"Write `{name} = [{example}]`.", module.location)
    return items
