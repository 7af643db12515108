"""A built kernel for one target."""

import functools
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.errors import ArtifactError
from farm.runtime import full_install
from farm.runtime.artifact_folder import Description
from farm.runtime.calls.call import PLAIN, Call, Operand, Settings, kept_arguments
from farm.runtime.calls.fast_path import Repeat, Repeats
from farm.runtime.calls.run import TooLarge
from farm.runtime.devices.device import Launch, Tensor
from farm.runtime.devices.dlpack import HostTensor
from farm.runtime.dtypes import dtype_named
from farm.runtime.executable import Executable
from farm.runtime.variants import Variants


class Program:
    """Call it with arrays. Nothing is loaded until then, so a GPU program can be built and saved anywhere."""

    def __init__(
        self, description: Description, artifacts: Mapping[str, bytes], *, cached: bool, emulate: bool = False
    ) -> None:
        self.metadata = {name: value for name, value in description.items() if name != "files"}
        self.key: str = description["key"]
        self.target: str = description["target"]
        self.cached = cached
        # Of the call that ended last.
        self.launches: list[Launch] = []
        self._custom_calls: dict[str, Callable[..., Any]] = {}
        self._artifacts = artifacts
        self._kind: str = description["kind"]
        self.emulated = emulate and self._kind not in ("cpu", "sim")
        if self.emulated and not can_be_emulated(description):
            raise ArtifactError(f"{self.target} was built without `emulate`: build it again with --emulate")
        self._inputs, self._outputs = (
            [dtype_named(tensor["dtype"]) for tensor in description["signature"][side]]
            for side in ("arguments", "results")
        )
        self._variants = Variants(description, artifacts["mlir"], self.emulated) if "mlir" in artifacts else None
        # The variants, if they are all the code that it has.
        self._jit = self._variants if "jit" in description else None
        self._repeats = Repeats()

    @property
    def device_binary(self) -> bytes:
        """One image with all the device functions, or empty if there are none; for a CPU, the shared library."""
        if self._kind == "cpu" and not self._jit:
            return self._artifacts["library"]
        return self._artifacts[self._kind] if self.metadata["device_functions"] else b""

    @property
    def variants(self) -> list["Program"]:
        """What calls have had compiled, and it still holds. The one that was used last comes last."""
        return self._variants.programs if self._variants else []

    def __repr__(self) -> str:
        return f"<farm.Program {self.metadata['signature']['entry']} for {self.target}>"

    def __call__(self, /, *arrays: Any, **settings: Any) -> Any:
        if settings:
            return self._call(arrays, Settings.of(settings))
        results = self._repeats.run(arrays)
        return self._call(arrays, PLAIN) if results is None else results

    def using(self, **settings: Any) -> Callable[..., Any]:
        """The program as a function whose every call has these settings."""
        checked = Settings.of(settings)
        return lambda *arrays: self._call(arrays, checked)

    def register(self, target: str, function: Callable[..., Any]) -> None:
        """Says what a `custom_call` does. The function takes its operands as arrays and its settings as keywords."""
        self._custom_calls[target] = function

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder for `farm.load`. Other targets of the same program may share it."""
        by_digest = {hashlib.sha256(data).hexdigest(): data for data in self._artifacts.values()}
        try:
            full_install.write_folder(Path(path), {self.target: self.metadata}, by_digest.__getitem__)
        except OSError as error:
            raise ArtifactError(f"cannot write to {path}: {error.strerror}") from None

    def prepare(self) -> None:
        """Load the code now, which the first call would do. Raises if this machine cannot run it."""
        self._check_machine()
        if self._jit and (general := self._jit.general()):
            general.prepare()

    def _check_machine(self) -> None:
        """Raises if this machine cannot run it. Compiles nothing."""
        if self._jit:
            self._jit.target_on(None)
        else:
            self._executable.prepare()

    @functools.cached_property
    def _executable(self) -> Executable:
        return Executable(self.metadata, self._artifacts, self.emulated)

    def _call(self, given: Sequence[Any], settings: Settings) -> Any:
        call = Call("sim" if self.emulated else self._kind, settings, self._custom_calls)
        kept = kept_arguments(self.metadata["signature"], given)
        arguments = list(map(call.argument, range(len(kept)), kept, self._inputs))
        arrays: list[Any] = [argument.tensor for argument in arguments]
        if settings is PLAIN and (repeated := self._repeats.run(arrays)) is not None:
            return repeated
        try:
            results, repeat = self._run(call, arguments, call.outputs(self._outputs), call.workspace())
        finally:
            self.launches = call.launches
        if repeat and settings is PLAIN:
            self._repeats.remember(arrays, repeat)
        handed = [_handed_back(result, settings) for result in results]
        return handed[0] if len(handed) == 1 else tuple(handed)

    def _run(
        self, call: Call, arguments: Sequence[Operand], outputs: Sequence[Operand | None], workspace: Tensor | None
    ) -> tuple[list[Operand], Repeat | None]:
        if self._jit:
            variant, taken = self._jit.choose([argument.tensor for argument in arguments], call.ordinal)
            results, repeat = variant._run(call, [arguments[number] for number in taken], outputs, workspace)
            return results, repeat if len(taken) == len(arguments) and not self._jit.goes_by_values else None
        try:
            return self._executable.run(call, arguments, outputs, workspace)
        except TooLarge:
            if not self._variants:
                raise
        return self._variants.wide()._run(call, arguments, outputs, workspace)


def can_be_emulated(description: Description) -> bool:
    return "emulation" in description or ("jit" in description and description["kind"] not in ("cpu", "sim"))


def _handed_back(result: Operand, settings: Settings) -> Any:
    if result.given is not None:
        return result.given
    if not settings.from_dlpack:
        return result.tensor
    return settings.from_dlpack(HostTensor(result.tensor) if isinstance(result.tensor, np.ndarray) else result.tensor)
