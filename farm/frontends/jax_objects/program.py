"""Calls a compiled program as JAX would call the function: with the user's own classes, PRNG keys and wide arrays."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from farm.errors import ArgumentError
from farm.runtime.calls.call import kept_arguments
from farm.runtime.frameworks.jax_function import flat_function
from farm.runtime.host_program import HostProgram


@dataclass(frozen=True)
class JaxFunction:
    """What it takes to call a compiled program as JAX would call the function."""

    name: str
    in_tree: Any
    out_tree: Any
    result_dtypes: list[Any]
    # This says, for each leaf of `in_tree`, whether the program takes it. JAX drops those that are not used.
    kept: tuple[bool, ...]

    def without(self, bound: Collection[int]) -> "JaxFunction":
        """Return the function without the parameters that hold these of the kept arguments, which are now weights."""
        taken = [position for position, is_kept in enumerate(self.kept) if is_kept]
        bound_leaves = {taken[number] for number in bound}
        arguments, keywords = self.in_tree.unflatten(range(self.in_tree.num_leaves))

        def is_passed(parameter: Any) -> bool:
            return bound_leaves.isdisjoint(jax.tree.leaves(parameter))

        passed = tuple(filter(is_passed, arguments)), {name: each for name, each in keywords.items() if is_passed(each)}
        leaves, in_tree = jax.tree.flatten(passed)
        return replace(self, in_tree=in_tree, kept=tuple(self.kept[leaf] for leaf in leaves))


class PytreeProgram(HostProgram):
    """A program that takes and returns the same pytrees as the JAX function, with NumPy arrays for leaves.

    Unlike a `Program`'s, a call's keywords are the function's own arguments. Settings such as `out` go through `using`.
    """

    def __init__(self, flat: HostProgram, function: JaxFunction) -> None:
        super().__init__(flat.metadata, flat._artifacts, flat._weights, cached=flat.cached, emulate=flat.emulated)
        self._function = function
        self._has_plain_results = not any(is_key(each) or each == jax.dtypes.float0 for each in function.result_dtypes)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._call_with(self._call_leaves_with, {}, arguments, keywords)

    def using(self, **settings: Any) -> Callable[..., Any]:
        # This checks the settings now, and not at the first call.
        super().using(**settings)
        if self._nested and settings.get("out") is not None:
            settings["out"] = self._nested.structure.flatten_out(settings["out"])
        return lambda *arguments, **keywords: self._call_with(self._call_leaves_with, settings, arguments, keywords)

    def as_jax(self, *, donate: bool = True) -> Callable[..., Any]:
        flat = flat_function(self, donate=donate)
        return lambda *arguments, **keywords: self._call_with(lambda given, _: flat(*given), {}, arguments, keywords)

    def _call_leaves_with(self, leaves: tuple[Any, ...], settings: dict[str, Any]) -> Any:
        # Most calls have nothing to convert, and finding that out leaf by leaf would cost more than the call.
        if (results := self._try_natively(leaves, settings)) is not NotImplemented:
            return results
        given = kept_arguments(self.metadata["signature"], leaves)
        return self._call(tuple(map(as_argument, given, self._inputs)), settings)

    def _call_with(
        self, call: Callable[..., Any], settings: dict[str, Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        function = self._function
        leaves, tree = jax.tree.flatten((arguments, keywords))
        if tree != function.in_tree:
            raise self._mismatch(arguments, keywords, tree)
        try:
            flat = call(tuple(itertools.compress(leaves, function.kept)), settings)
        except ArgumentError as error:
            raise (self._nested.with_names(error) if self._nested else error) from None
        results = flat if isinstance(flat, tuple) else (flat,)
        plain = results if self._has_plain_results else map(_as_result, results, function.result_dtypes)
        return function.out_tree.unflatten(plain)

    def _mismatch(self, arguments: tuple[Any, ...], keywords: dict[str, Any], tree: Any) -> ArgumentError:
        """Return the error for arguments of another pytree. It starts with the path to the difference, if it can."""
        function = self._function
        trees = f"{function.name} takes (args, kwargs) of {function.in_tree!s:.1000}, and was given {tree!s:.1000}"
        try:
            if self._nested:
                self._nested.structure.flatten(arguments, keywords)
        except ArgumentError as error:
            return ArgumentError(f"{error}. {trees}")
        return ArgumentError(trees)


def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def as_argument(leaf: Any, dtype: np.dtype[Any]) -> Any:
    """Return a leaf as compiled code takes it, where it expects this dtype."""
    if isinstance(leaf, jax.Array) and is_key(leaf.dtype):
        return jax.random.key_data(leaf)
    # Unless told otherwise, JAX narrows 64-bit arrays, and did so to the ones that the function was traced with.
    is_narrowed = isinstance(leaf, np.ndarray | np.generic) and jax.dtypes.canonicalize_dtype(leaf.dtype) == dtype
    return leaf.astype(dtype, copy=False) if is_narrowed else leaf


def _as_result(array: Any, dtype: Any) -> Any:
    if is_key(dtype):
        return jax.random.wrap_key_data(array, dtype=dtype)
    # float0 is the type of an integer's gradient. It holds no values, so only the shape is taken from the result.
    return np.zeros(array.shape, dtype) if dtype == jax.dtypes.float0 else array
