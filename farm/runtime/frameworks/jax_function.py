"""`Program.as_jax`: a function that JAX traces into a custom call, which XLA hands straight to the C runtime."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from farm.errors import ArgumentError, UsageError
from farm.runtime import _native
from farm.runtime.calls.call import kept_arguments
from farm.runtime.frameworks.binding import Binding, bind
from farm.runtime.frameworks.result_shapes import Symbols
from farm.runtime.trees import Record

if TYPE_CHECKING:
    from farm.runtime.host_program import HostProgram

_TARGET = "kernel_farm"
# XLA packs several elements of these types into a byte, and kernels give each a byte of its own.
_PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4}
_offered: set[int] = set()
_registering = threading.Lock()


def flat_function(program: "HostProgram", *, donate: bool) -> Callable[..., Any]:
    """Return the program as a function of JAX's arrays, which takes and returns what `call_flat` does."""
    binding = bind(program)
    for dtype in (*binding.dtypes, *binding.result_dtypes):
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise UsageError(
                f"{binding.signature['entry']} takes or gives {dtype}, which JAX has only with 64-bit types on: "
                'call `jax.config.update("jax_enable_x64", True)` first'
            )
    with _registering:
        _register()

    def call(*given: Any) -> Any:
        kept = kept_arguments(binding.signature, given)
        arrays = list(map(_as_array, range(len(kept)), kept, binding.dtypes))
        results = _custom_call(binding, arrays, donate)
        return results[0] if len(results) == 1 else tuple(results)

    return call


def nested_function(program: "HostProgram", *, donate: bool) -> Callable[..., Any]:
    """Return the program as a function that takes and returns its structure, if it has one."""
    nested = program._nested
    if nested and (module := nested.structure.module) and (module.state or module.updates):
        raise UsageError(
            "the PyTorch module writes to its buffers or arguments, and JAX's arrays cannot be written. "
            "Export a module that returns the new values"
        )
    flat = flat_function(program, donate=donate)
    return (lambda *arguments, **keywords: nested.call(flat, arguments, keywords)) if nested else flat


@functools.cache
def _register() -> None:
    # The handler knows a program that is on the wrong platform, and has a better message for it than XLA has.
    for platform in ("cpu", "CUDA", "ROCM"):
        jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(platform != "cpu"), platform=platform)
    # The user may have registered it already.
    with contextlib.suppress(ValueError):
        jax.tree_util.register_pytree_node(
            Record,
            lambda record: (tuple(dict.values(record)), tuple(dict.keys(record))),
            lambda names, values: Record(zip(names, values, strict=True)),
        )


def _as_array(number: int, given: Any, dtype: np.dtype[Any]) -> Any:
    try:
        array = given if isinstance(given, jax.Array) else jax.numpy.asarray(given)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"argument {number} cannot become an array of {dtype}: {error}") from None
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    # A Python number takes its argument's type if it fits, as it would beside an array of that type.
    if array.dtype != dtype and jax.typeof(array).weak_type and jax.numpy.result_type(array, dtype) == dtype:
        return array.astype(dtype)
    if array.dtype != dtype:
        raise ArgumentError(f"argument {number} has dtype {array.dtype}, but the kernel takes {dtype}")
    return array


def _custom_call(binding: Binding, arrays: list[Any], donate: bool) -> Any:
    code, shapes = binding.code_for([array.shape for array in arrays], Symbols(jax.core.max_dim, _is_never_negative))
    # A variant is offered with the custom calls of the program that it serves.
    identity = int(binding.digest[:15], 16) ^ (0 if code is binding.program else int(bind(code).digest[-15:], 16))
    with _registering:
        if identity not in _offered:
            code._executable.kernel.offer_to_xla(identity, binding.custom_calls)
            _offered.add(identity)
    aliases = {at: result for at, result in binding.donations.items() if donate and arrays[at].shape == shapes[result]}
    call = jax.ffi.ffi_call(
        _TARGET,
        list(map(jax.ShapeDtypeStruct, shapes, map(_stored_as, binding.result_dtypes))),
        # Nothing says which of a program's dimensions, if any, is a batch.
        vmap_method="sequential",
        input_output_aliases=aliases,
    )
    results = call(*map(_unpacked, arrays), kernel=np.int64(identity))
    pairs = zip(results, binding.result_dtypes, strict=True)
    return [each if each.dtype == dtype else each.astype(dtype) for each, dtype in pairs]


def _stored_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which XLA lays out such a tensor as kernels do."""
    return np.dtype(np.uint8) if dtype.name in _PACKED_BITS else dtype


def _unpacked(array: Any) -> Any:
    bits = _PACKED_BITS.get(array.dtype.name)
    return array.astype(np.uint8) & (2**bits - 1) if bits else array


def _is_never_negative(size: Any) -> bool:
    try:
        return bool(size >= 0)
    except jax.errors.InconclusiveDimensionOperation:
        return False
