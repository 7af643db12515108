"""`Program.as_torch`: a `torch.library` op that runs a program on PyTorch's own memory, and a function that calls it.

The op takes and returns flat tensors, as in `farm::main_9f2c(Tensor x0, Tensor(m1!) x1) -> Tensor`. A result that is
written into its donated argument is not among the op's returns, since PyTorch lets no custom op return an alias.
"""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from farm.errors import ArgumentError, UsageError
from farm.runtime.calls.call import fits, kept_arguments
from farm.runtime.frameworks.binding import Binding, bind
from farm.runtime.frameworks.result_shapes import Shape, Symbols
from farm.runtime.frameworks.torch_records import with_tensor_records
from farm.runtime.structure import NestedCalls

if TYPE_CHECKING:
    from farm.runtime.host_program import HostProgram

_MAX_REMEMBERED_SHAPES = 1024
_SYMBOLS = Symbols(torch.sym_max, lambda size: statically_known_true(size >= 0))
# An op lasts as long as the library that defined it.
_library = torch.library.Library("farm", "FRAGMENT")
_defining = threading.Lock()


def torch_function(program: "HostProgram", *, donate: bool) -> Callable[..., Any]:
    """Return a function that takes and returns the program's structure. Dynamo traces through it, down to the op."""
    nested = program._nested
    module = nested.structure.module if nested else None
    binding = bind(program)
    with _defining:
        functional = _op_for(binding, False).overload
        # A module's writes are part of its meaning, so they need no `donate`.
        op = _op_for(binding, bool(binding.donations) and (donate or module is not None))
    overload, dtypes, signature, written = op.overload, op.dtypes, binding.signature, op.written
    state = [_from_numpy(each).to(op.device_type) for each in program.state.values()]
    count = len(binding.result_dtypes)
    returned = count - (module.updates if module else 0)
    device_type = op.device_type
    # These are the classes of Python's numbers that each argument takes.
    numbers = [tuple(type(one) for one in (True, 1, 1.0, 1j) if fits(one, dtype)) for dtype in binding.dtypes]

    def flat(*given: Any) -> Any:
        kept = kept_arguments(signature, (*given, *state))
        tensors = [
            each if isinstance(each, torch.Tensor) else _as_tensor(at, each, dtypes[at], numbers[at], device_type)
            for at, each in enumerate(kept)
        ]
        if written and torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            # An op that writes can have no backward, so autograd would take its results for constants.
            results = _listed(functional(*tensors))
            for result, at in written:
                tensors[at].detach().copy_(results[result].detach())
        else:
            results = _listed(overload(*tensors))
            for result, at in written:
                results.insert(result, tensors[at])
        return results[0] if returned == 1 else tuple(results[:returned])

    function = _with_structure(with_tensor_records(nested), flat) if nested else flat
    function.op = overload  # type: ignore[attr-defined]
    return function


def _as_tensor(at: int, given: Any, dtype: Any, numbers: tuple[type, ...], device_type: str) -> Any:
    """Convert an argument. Only a number that fits takes the wanted dtype, so that the op can refuse any other."""
    try:
        return torch.as_tensor(given, dtype=dtype if type(given) in numbers else None, device=device_type)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"argument {at} cannot become a tensor of {dtype}: {error}") from None


def _listed(returned: Any) -> list[Any]:
    return [] if returned is None else [returned] if isinstance(returned, torch.Tensor) else list(returned)


def _with_structure(nested: NestedCalls, flat: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: nested.call(flat, arguments, keywords)


class _Op:
    def __init__(self, binding: Binding, donates: bool) -> None:
        self._binding = binding
        self.device_type = "cuda" if binding.is_for_gpu else "cpu"
        self.dtypes = list(map(_torch_dtype, binding.dtypes))
        self._result_dtypes = list(map(_torch_dtype, binding.result_dtypes))
        # These are the results that are written in place, in their order, each beside its argument.
        self.written = sorted((result, at) for at, result in binding.donations.items()) if donates else []
        self._donors = dict(self.written)
        self._code_for = functools.lru_cache(_MAX_REMEMBERED_SHAPES)(binding.code_for)
        stem = re.sub(r"[^A-Za-z0-9]+", "_", binding.signature["entry"])[:60].strip("_0123456789") or "main"
        name = f"{stem}_{binding.digest[:16]}{'_in_place' if donates else ''}"
        parameters = (
            f"Tensor(m{at}!) x{at}" if at in self._donors.values() else f"Tensor x{at}"
            for at in range(len(self.dtypes))
        )
        returns = ["Tensor"] * (len(self._result_dtypes) - len(self.written))
        _library.define(
            f"{name}({', '.join(parameters)}) -> ({', '.join(returns)})", tags=[torch.Tag.pt2_compliant_tag]
        )
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        self.overload = getattr(torch.ops.farm, name).default
        torch.library.register_fake(self.overload, self._fake, lib=_library)
        if not donates:
            torch.library.register_autograd(self.overload, _backward, setup_context=_note_inputs, lib=_library)

    def _fake(self, *tensors: Any) -> Any:
        shapes = self._binding.code_for([tuple(each.shape) for each in tensors], _SYMBOLS)[1]
        return self._returned(self._results(tensors, shapes, self._device_of(tensors)))

    def _run(self, *given: Any) -> Any:
        device = self._device_of(given)
        # These return the tensor itself unless it is a view that kernels cannot read.
        tensors = [each.resolve_conj().resolve_neg().contiguous() for each in given]
        code, shapes = self._code_for(argument_shapes := tuple([tuple(each.shape) for each in tensors]))
        results, executable = self._results(tensors, shapes, device), code._executable
        arguments = tuple(
            [(each.data_ptr(), shape, False) for each, shape in zip(tensors, argument_shapes, strict=True)]
        )
        out = tuple([(each.data_ptr(), shape, True) for each, shape in zip(results, shapes, strict=True)])
        custom_calls = self._binding.custom_calls
        if self._binding.is_for_gpu:
            # PyTorch's allocator orders the reuse of memory by the stream, so nothing has to be kept alive here. A
            # workspace from it also lets the temporaries share the memory that PyTorch has cached.
            size = code.metadata.get("workspace_bytes")
            scratch = torch.empty(size, dtype=torch.uint8, device=device) if size else None
            workspace = None if scratch is None else (scratch.data_ptr(), (scratch.numel(),), True)
            stream = torch.cuda.current_stream(device).cuda_stream
            executable.kernel.run(arguments, out, workspace, False, custom_calls, device.index, stream)
        else:
            executable.kernel.run(arguments, out, None, False, custom_calls)
        for _, at in self.written:
            if tensors[at] is not given[at]:
                given[at].copy_(tensors[at])
            torch.autograd.graph.increment_version(given[at])
        return self._returned(results)

    def _device_of(self, tensors: Sequence[Any]) -> Any:
        """Check the arguments' dtypes and devices, and return the device of the call."""
        is_for_gpu = self._binding.is_for_gpu
        if not tensors:
            return torch.device("cuda", torch.cuda.current_device()) if is_for_gpu else torch.device("cpu")
        device = tensors[0].device
        for number, (tensor, dtype) in enumerate(zip(tensors, self.dtypes, strict=True)):
            if tensor.dtype != dtype:
                raise ArgumentError(f"argument {number} has dtype {tensor.dtype}, but the kernel takes {dtype}")
            if tensor.layout is not torch.strided:
                raise ArgumentError(f"argument {number} has the layout {tensor.layout}: make it dense first")
            if tensor.device != device:
                raise ArgumentError(f"argument {number} is on the device {tensor.device}, but the first is on {device}")
        if device.type not in (self.device_type, "meta"):
            where = f"{self._binding.program.target}, which runs on {'a GPU' if is_for_gpu else 'the CPU'}"
            raise ArgumentError(f"argument 0 is on the device {device}, but the program was built for {where}")
        return device

    def _results(self, tensors: Sequence[Any], shapes: Sequence[Shape], device: Any) -> list[Any]:
        """Return the tensor that receives each result: its donated argument, or a new one."""
        for result, at in self.written:
            if tuple(tensors[at].shape) != shapes[result]:
                have, want = list(tensors[at].shape), list(shapes[result])
                raise ArgumentError(f"argument {at} has shape {have}, so it cannot be updated with a result of {want}")
        return [
            tensors[self._donors[number]] if number in self._donors else torch.empty(shape, dtype=dtype, device=device)
            for number, (shape, dtype) in enumerate(zip(shapes, self._result_dtypes, strict=True))
        ]

    def _returned(self, results: Sequence[Any]) -> Any:
        new = [each for number, each in enumerate(results) if number not in self._donors]
        return None if not new else new[0] if len(new) == 1 else tuple(new)


_op_for = functools.cache(_Op)


def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    if not isinstance(found := getattr(torch, dtype.name, None), torch.dtype):
        raise UsageError(f"the program takes or gives {dtype}, which PyTorch does not have")
    return found


def _from_numpy(array: Any) -> Any:
    """Return a copy. PyTorch does not know the types of ml_dtypes, but has the same names for them."""
    known = array.view(f"u{array.itemsize}") if array.dtype.type.__module__ == "ml_dtypes" else array
    return torch.from_numpy(known.copy()).view(_torch_dtype(array.dtype))


# A model that has parameters is traced with its gradient even for inference. So the gradient is an op too, which
# fails only if it runs.
def _refuse_gradient(gradients: Sequence[Any], like: Any) -> Any:
    raise UsageError(
        "a kernel-farm program computes no gradient: call it under `torch.no_grad()`, or detach its inputs"
    )


def _note_inputs(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    # Saving the tensors themselves would keep their memory, and forbid writes to them.
    ctx.input_types = [(each.shape, each.dtype) for each in inputs]


def _backward(ctx: Any, *gradients: Any) -> Any:
    given = [each for each in gradients if each is not None]
    return tuple(
        torch.ops.farm.no_gradient(given, given[0].new_empty(shape, dtype=dtype)) if is_needed else None
        for (shape, dtype), is_needed in zip(ctx.input_types, ctx.needs_input_grad, strict=True)
    )


_library.define("no_gradient(Tensor[] gradients, Tensor like) -> Tensor")
_library.impl("no_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("farm::no_gradient", lambda gradients, like: torch.empty_like(like), lib=_library)
