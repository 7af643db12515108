"""Turns JAX's `Lowered` and `Exported` into MLIR bytecode, and wraps the compiled program so that it takes pytrees.

It is imported only when `farm.compile` is given an object of JAX's.
"""

import functools
import io
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from farm.errors import ArgumentError, UsageError
from farm.runtime.calls.call import PLAIN, Settings, kept_arguments
from farm.runtime.program import Program
from workers.compiler.frontend.parse.jax_convention import Convention


@dataclass(frozen=True)
class JaxFunction:
    """A JAX function's source, and what it takes to call the compiled program as JAX would call the function."""

    name: str
    source: bytes
    in_tree: Any
    out_tree: Any
    result_dtypes: list[Any]
    # JAX passes these closed-over arrays before the function's own arguments.
    constants: tuple[Any, ...] = ()

    @staticmethod
    def of(given: Any) -> "JaxFunction":
        if isinstance(given, jax.export.Exported):
            return _exported(given)
        if isinstance(given, jax.stages.Lowered):
            return _lowered(given)
        raise UsageError(
            f"the source is a {type(given).__name__} of JAX's: give `jax.jit(f).lower(*args)`, "
            "or `jax.export.export(jax.jit(f))(*args)`"
        )


def _exported(exported: Any) -> JaxFunction:
    """Convert an `Exported`. Its `serialize` is not used, since that refuses pytrees of unregistered classes."""
    kept = _kept_mask(set(exported.module_kept_var_idx), len(exported.in_avals))
    with make_ir_context():
        source = _bytecode(exported.mlir_module(serialized=False), Convention(tuple(exported.platforms), kept))
    dtypes = [result.dtype for result in exported.out_avals]
    return JaxFunction(exported.fun_name, source, exported.in_tree, exported.out_tree, dtypes)


def _lowered(lowered: Any) -> JaxFunction:
    # JAX has no public way to ask a `Lowered` for these. It must match the pinned jaxlib, so they cannot drift.
    lowering = lowered._lowering
    constants, platforms = tuple(lowering.const_args), tuple(lowering._platforms)
    count = len(constants) + lowered.in_tree.num_leaves
    kept = _kept_mask(lowering.compile_args["kept_var_idx"], count)
    if lowering.compile_args.get("mut"):
        raise UsageError("the function writes to a `jax.Ref`, and a kernel changes no argument: return the new value")
    if any(not isinstance(size, int) for each in jax.tree.leaves(lowered.args_info) for size in each.shape):
        raise UsageError("a `Lowered` cannot find its symbolic sizes: give `jax.export.export(jax.jit(f))(*shapes)`")
    module = lowered.compiler_ir("stablehlo")
    name = ir.StringAttr(module.operation.attributes["sym_name"]).value.removeprefix("jit_")
    dtypes = [result.dtype for result in jax.tree.leaves(lowered.out_info)]
    source = _bytecode(module, Convention(platforms, kept))
    return JaxFunction(name, source, lowered.in_tree, lowered.out_tree, dtypes, constants)


def _kept_mask(kept_positions: Container[int], count: int) -> tuple[bool, ...]:
    """Say for each of `count` arguments whether the module takes it. JAX drops those that the function does not use."""
    return tuple(position in kept_positions for position in range(count))


def _bytecode(module: Any, convention: Convention) -> bytes:
    """Serialize a module with its calling convention written into it."""
    # JAX caches the module, so the convention goes on a copy.
    copy = module.operation.clone(False).operation
    convention.write(copy, ir)
    copy.write_bytecode(written := io.BytesIO())
    return written.getvalue()


class PytreeProgram(Program):
    """A program that takes and returns the same pytrees as the JAX function, with NumPy arrays for leaves.

    Unlike a `Program`'s, a call's keywords are the function's own arguments. Settings such as `out` go through `using`.
    """

    def __init__(self, flat: Program, function: JaxFunction) -> None:
        super().__init__(flat.metadata, flat._artifacts, flat._weights, cached=flat.cached, emulate=flat.emulated)
        self._function = function

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._call_with(PLAIN, *arguments, **keywords)

    def using(self, **settings: Any) -> Callable[..., Any]:
        checked = Settings.of(settings)
        if checked.out is not None:
            checked = replace(checked, out=jax.tree.leaves(checked.out))
        return functools.partial(self._call_with, checked)

    def _call_with(self, settings: Settings, /, *arguments: Any, **keywords: Any) -> Any:
        function = self._function
        leaves, tree = jax.tree.flatten((arguments, keywords))
        if tree != function.in_tree:
            raise ArgumentError(f"{function.name} takes (args, kwargs) of {function.in_tree}, and was given {tree}")
        given = kept_arguments(self.metadata["signature"], [*function.constants, *leaves])
        flat = self._call(list(map(_as_argument, given, self._inputs)), settings)
        results = flat if isinstance(flat, tuple) else (flat,)
        return function.out_tree.unflatten(map(_as_result, results, function.result_dtypes))


def _is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def _as_argument(leaf: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(leaf, jax.Array) and _is_key(leaf.dtype):
        return jax.random.key_data(leaf)
    # Unless told otherwise, JAX narrows 64-bit arrays, and did so to the ones that the function was traced with.
    is_narrowed = isinstance(leaf, np.ndarray | np.generic) and jax.dtypes.canonicalize_dtype(leaf.dtype) == dtype
    return leaf.astype(dtype, copy=False) if is_narrowed else leaf


def _as_result(array: Any, dtype: Any) -> Any:
    if _is_key(dtype):
        return jax.random.wrap_key_data(array, dtype=dtype)
    # float0 is the type of an integer's gradient. It holds no values, so only the shape is taken from the result.
    return np.zeros(array.shape, dtype) if dtype == jax.dtypes.float0 else array
