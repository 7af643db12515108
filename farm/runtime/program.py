"""`farm.Program`: a built kernel for one target. docs/python.md describes its members.

This is the base of the two kinds, and has what they share: their description, their artifacts and saving. A
`HostProgram` has host code and is called. A `DeviceKernel` has none and is launched.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from farm.errors import ArtifactError
from farm.runtime import full_install
from farm.runtime.artifact_folder import Description
from farm.runtime.calls.call import Settings
from farm.runtime.calls.custom_calls import CustomCalls
from farm.runtime.devices.weights import LoadedWeight
from farm.runtime.executable import Launch


class Program:
    """Call it with arrays. It returns its one result, or else a tuple.

    Code is loaded by the first call or by `prepare`, so a GPU program can be built and saved anywhere.
    """

    def __new__(cls, *given: Any, **_: Any) -> "Program":
        """Make `Program(description, ...)` give the kind that the description calls for, as `pathlib.Path` does."""
        return super().__new__(_kind_for(given[0]) if cls is Program else cls)

    def __init__(
        self,
        description: Description,
        artifacts: Mapping[str, bytes],
        weights: Mapping[str, LoadedWeight] | None = None,
        *,
        cached: bool,
        emulate: bool = False,
    ) -> None:
        """`artifacts` has all the artifacts but the weights, which are in `weights` under their own names."""
        self.metadata = {name: value for name, value in description.items() if name != "files"}
        self.key: str = description["key"]
        self.target: str = description["target"]
        self.cached = cached
        self._custom_calls = CustomCalls()
        self._artifacts = artifacts
        self._weights = weights or {}
        self._kind: str = description["kind"]
        self.emulated = emulate and self._kind not in ("cpu", "sim")
        if self.emulated and not can_be_emulated(description):
            raise ArtifactError(f"{self.target} was built without `emulate`: build it again with --emulate")

    @property
    def state(self) -> dict[str, Any]:
        """The buffers that a PyTorch module writes, by name. These are the program's own tensors, and not copies."""
        return {}

    def reset(self) -> None:
        """Give the state the values that it had when the program was built."""

    @property
    def device_binary(self) -> bytes:
        """The image with all the device functions, which is empty if there are none. For a CPU, the shared library."""
        if self._kind == "cpu" and "jit" not in self.metadata:
            return self._artifacts["library"]
        return self._artifacts[self._kind] if self.metadata["device_functions"] else b""

    @property
    def launches(self) -> list[Launch]:
        """The launches of the call that ended last."""
        raise NotImplementedError

    @property
    def variants(self) -> list["Program"]:
        """The programs that were compiled for its calls and are still held, with the most recently used last."""
        return []

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._call(arguments, keywords)

    def call_flat(self, /, *arrays: Any, **settings: Any) -> Any:
        """Call the program with the leaves of its arguments, and return the one leaf of its results or a tuple."""
        return self._call(arrays, settings)

    def using(self, **settings: Any) -> Callable[..., Any]:
        """Return the program as a function whose every call has these settings."""
        # This checks the settings now, and not at the first call.
        Settings.of(settings)
        return lambda *arrays: self._call(arrays, settings)

    def as_jax(self, *, donate: bool = True) -> Callable[..., Any]:
        """Return the program as a function of JAX's arrays, which works inside `jax.jit` with no Python on the call."""
        raise NotImplementedError

    def as_torch(self, *, donate: bool = False) -> Callable[..., Any]:
        """Return a function that calls the program as an op, which `torch.compile` and `torch.export` accept."""
        raise NotImplementedError

    def register(self, target: str, function: Callable[..., Any]) -> None:
        """Set the function for a `custom_call`. It takes the operands as arrays, and the settings as keywords."""
        self._custom_calls.functions[target] = function

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder for `farm.load`. Other targets of the same program may share it."""
        by_digest = {hashlib.sha256(data).hexdigest(): data for data in self._artifacts.values()}
        weights = {weight.digest: weight for weight in self._weights.values()}
        try:
            full_install.write_folder(
                Path(path), {self.target: self.metadata}, by_digest.__getitem__, lambda each: _checked(weights[each])
            )
        except OSError as error:
            raise ArtifactError(f"cannot write to {path}: {error.strerror}") from None

    def prepare(self) -> None:
        """Load the code and the weights now, which the first call would do. Raises if this machine cannot run it."""
        self._check_machine()

    def _check_machine(self) -> None:
        """Raise RunError if this machine cannot run the program. Unlike `prepare`, this compiles nothing."""
        raise NotImplementedError

    def _call(self, given: tuple[Any, ...], settings: dict[str, Any]) -> Any:
        raise NotImplementedError


def _kind_for(description: Description) -> type[Program]:
    """A source in another language than MLIR has no host code."""
    if "language" in description:
        from farm.runtime.device_kernel import DeviceKernel

        return DeviceKernel
    from farm.runtime.host_program import HostProgram

    return HostProgram


def can_be_emulated(description: Description) -> bool:
    """Return whether this GPU target has code for the emulator, or is a JIT kernel, which can have some compiled."""
    return "emulation" in description or ("jit" in description and description["kind"] not in ("cpu", "sim"))


def _checked(weight: LoadedWeight) -> Iterator[bytes]:
    """Yield a weight's bytes. They are hashed again, since a mapping follows a file that is edited in place."""
    hasher = hashlib.sha256()
    for piece in weight.pieces():
        hasher.update(data := piece.tobytes())
        yield data
    if hasher.hexdigest() != weight.digest:
        raise ArtifactError(f"the file of the weight {weight.digest} has been edited since it was loaded")
