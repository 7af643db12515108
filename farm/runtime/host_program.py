"""`HostProgram`: a `Program` with host code, which is called with arrays. Every source in MLIR gives one.

A call on NumPy's arrays for the host goes straight to the C runtime. Any other has its tensors converted, and goes to
the program's `Executable`, or to one of its `Variants` if code must be compiled for it.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from farm.runtime import _native
from farm.runtime.artifact_folder import WEIGHT_PREFIX, Description
from farm.runtime.calls.call import Call, Operand, Settings, kept_arguments
from farm.runtime.devices.device_array import Tensor
from farm.runtime.devices.dlpack import HostTensor
from farm.runtime.devices.gpu import VENDORS
from farm.runtime.devices.weights import LoadedWeight
from farm.runtime.dtypes import dtype_named
from farm.runtime.executable import Executable, Launch
from farm.runtime.program import Program
from farm.runtime.variants import Variants

if TYPE_CHECKING:
    from farm.runtime.module_calls import ModuleCalls
    from farm.runtime.structure import NestedCalls, Structure

# The C runtime's own function for a call takes these settings.
_NATIVE_SETTINGS = frozenset({"out", "donate"})


class HostProgram(Program):
    def __init__(
        self,
        description: Description,
        artifacts: Mapping[str, bytes],
        weights: Mapping[str, LoadedWeight] | None = None,
        *,
        cached: bool,
        emulate: bool = False,
    ) -> None:
        super().__init__(description, artifacts, weights, cached=cached, emulate=emulate)
        # These are the dtypes of the arguments and of the results.
        self._inputs, self._outputs = (
            [dtype_named(tensor["dtype"]) for tensor in description["signature"][side]]
            for side in ("arguments", "results")
        )
        # A program holds its IR if it is a JIT kernel, or may need a variant with 64-bit indices.
        self._variants = (
            Variants(description, artifacts["mlir"], self._weights, self.emulated) if "mlir" in artifacts else None
        )
        # A JIT kernel has no code of its own, so every call goes to a variant.
        self._jit = self._variants if "jit" in description else None
        # This is the code that made the last call: the program's own, or a variant's.
        self._last_run: Executable | None = None
        # Once the program's own code has run on the host, this is the C runtime's function for calling it.
        self._call_natively: Callable[..., Any] | None = None
        self._nested: NestedCalls | None = None
        self._module: ModuleCalls | None = None
        if "structure" in description["signature"]:
            # These take a fifth of the runtime's time to import, and a plain kernel needs neither.
            from farm.runtime import module_calls, structure

            self._nested = structure.NestedCalls(description["signature"])
            if self._nested.structure.module:
                self._module = module_calls.ModuleCalls(description, self._weights, emulated=self.emulated)

    @property
    def state(self) -> dict[str, Any]:
        return dict(self._module.state) if self._module else {}

    def reset(self) -> None:
        if self._module:
            self._module.reset()

    @property
    def launches(self) -> list[Launch]:
        return self._last_run.traffic.launches if self._last_run else []

    @property
    def variants(self) -> list[Program]:
        return [*self._variants.programs] if self._variants else []

    def __repr__(self) -> str:
        return f"<farm.Program {self.metadata['signature']['entry']} for {self.target}>"

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if self._nested:
            return self._nested.call(self._call_leaves, arguments, keywords)
        return self._call(arguments, keywords)

    @property
    def _call_leaves(self) -> Callable[..., Any]:
        """The call that takes and returns the leaves of the structure. A PyTorch module's `main` has more."""
        return functools.partial(self._module.call, self.call_flat) if self._module else self.call_flat

    def using(self, **settings: Any) -> Callable[..., Any]:
        flat = super().using(**settings)
        if nested := self._nested:
            return lambda *arguments, **keywords: nested.call(self._call_leaves, arguments, keywords, settings)
        return flat

    def as_jax(self, *, donate: bool = True) -> Callable[..., Any]:
        from farm.runtime.frameworks.jax_function import nested_function

        return nested_function(self, donate=donate)

    def as_torch(self, *, donate: bool = False) -> Callable[..., Any]:
        from farm.runtime.frameworks.torch_op import torch_function

        return torch_function(self, donate=donate)

    def prepare(self) -> None:
        self._check_machine()
        if self._jit and (general := self._jit.general()):
            general.prepare()
        elif self._jit:
            self._keep_weights_on(None)

    def _with_structure(self, structure: "Structure") -> "HostProgram":
        """Take and return a framework's own classes, by a structure that is otherwise the same as the metadata's."""
        assert self._nested
        self._nested.structure = replace(structure, module=self._nested.structure.module)
        return self

    def _borrowing(self, lent: Mapping[str, LoadedWeight]) -> "HostProgram":
        """Return this variant with its parent's values for the weights that it only declares."""
        names = [each["name"] for each in self.metadata.get("weights", ())]
        weights = {name: lent[name] for name in names if name in lent} | dict(self._weights)
        digests = self.metadata["artifacts"] | {WEIGHT_PREFIX + name: each.digest for name, each in weights.items()}
        description = self.metadata | {"artifacts": digests}
        return HostProgram(description, self._artifacts, weights, cached=self.cached, emulate=self.emulated)

    def _check_machine(self) -> None:
        if self._jit:
            self._jit.target_on(None)
        else:
            self._executable.prepare()

    @functools.cached_property
    def _executable(self) -> Executable:
        return Executable(self.metadata, self._artifacts, self._weights, self.emulated)

    def _keep_weights_on(self, ordinal: int | None) -> None:
        """Make a JIT kernel hold its weights on a GPU, so that they stay there while its variants come and go."""
        if self._weights and self._kind in VENDORS and not self.emulated:
            self._executable.prepare(ordinal)

    def _call(self, given: tuple[Any, ...], settings: dict[str, Any]) -> Any:
        results = self._try_natively(given, settings)
        return self._convert_and_call(given, Settings.of(settings)) if results is NotImplemented else results

    def _try_natively(self, given: tuple[Any, ...], settings: dict[str, Any]) -> Any:
        """Make a call that needs nothing of Python, or else return NotImplemented. Every line here counts."""
        if not (call := self._call_natively or (self._jit and self._known_variant(self._jit, given))):
            return NotImplemented
        if not settings:
            return call(given, None, False, self._custom_calls)
        if _NATIVE_SETTINGS.issuperset(settings):
            return call(given, settings.get("out"), settings.get("donate", False), self._custom_calls)
        return NotImplemented

    def _known_variant(self, jit: Variants, given: Sequence[Any]) -> Callable[..., Any] | None:
        """Return the C runtime's function for calling the variant that was chosen for these shapes before."""
        if variant := jit.by_shapes.get(tuple([each.shape if type(each) is np.ndarray else (-1,) for each in given])):
            self._last_run = variant._last_run
            return variant._call_natively
        return None

    def _convert_and_call(self, given: Sequence[Any], settings: Settings) -> Any:
        # Another thread may be in the middle of importing PyTorch.
        compiler: Any = sys.modules.get("torch.compiler")
        if hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling():
            # Dynamo fails on DLPack's methods, so the call breaks its graph. `as_torch` gives a call that does not.
            return compiler.disable(self._convert_and_call)(given, settings)
        call = Call("sim" if self.emulated else self._kind, settings)
        kept = kept_arguments(self.metadata["signature"], given)
        arguments = list(map(call.argument, range(len(kept)), kept, self._inputs))
        returned = self._run(self, call, arguments, call.outputs(self._outputs), call.workspace())
        results = [_for_caller(result, settings) for result in returned]
        return results[0] if len(results) == 1 else tuple(results)

    def _run(
        self,
        called: "HostProgram",
        call: Call,
        arguments: Sequence[Operand],
        outputs: Sequence[Operand | None],
        workspace: Tensor | None,
    ) -> list[Operand]:
        """Make a call of `called`, which is this program or the one whose variant it is."""
        if self._jit:
            variant, passed_on = self._jit.choose([argument.tensor for argument in arguments], call.ordinal)
            self._keep_weights_on(call.ordinal)
            return variant._run(called, call, [arguments[number] for number in passed_on], outputs, workspace)
        self._last_run = called._last_run = executable = self._executable
        if not executable.is_for_gpu and not self._variants:
            self._call_natively = executable.kernel.call
        try:
            return executable.run(call, arguments, outputs, workspace, called._custom_calls)
        except _native.TooLarge:
            # A module may have written some of its tensors by now, and a second call would write them again.
            if not self._variants or (called._module and executable.donors):
                raise
        return self._variants.with_64bit_indices()._run(called, call, arguments, outputs, workspace)


def _for_caller(result: Operand, settings: Settings) -> Any:
    """Return the caller's own object if the result was written into one, and otherwise the new tensor."""
    if result.given is not None:
        return result.given
    if not settings.from_dlpack:
        return result.tensor
    return settings.from_dlpack(HostTensor(result.tensor) if isinstance(result.tensor, np.ndarray) else result.tensor)
