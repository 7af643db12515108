"""What takes the place of a GPU and of a call's arguments, so that Triton's JIT runs with neither."""

import importlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton.runtime import JITFunction, KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

# The JIT gives each of these types to such a value. Only an annotation makes it choose any other.
_LARGE = {"i64": 2**32, "u64": 2**63}


class Mistake(Exception):
    """The manifest is wrong. The arguments are a message, and then the path of the key."""


class Driver:
    """Stands in for Triton's driver. It knows which GPU it is, and can run nothing."""

    def __init__(self) -> None:
        self.target: Any = None
        # The user's code has asked for the target, and may have kept the answer.
        self.was_asked = False

    def switch_to(self, target: Any) -> bool:
        """Become this target, unless the user's code knows of another."""
        if not self.was_asked:
            self.target = target
        return bool(self.target == target)

    def get_current_target(self) -> Any:
        self.was_asked = True
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int = 0) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return importlib.import_module("torch").device("cuda", 0)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a build has no GPU, so Triton's driver has no `{name}`")


@dataclass(frozen=True)
class Tensor:
    """This has all that the JIT asks of a tensor."""

    dtype: Any
    is_aligned: bool
    is_small: bool

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else 8

    def ptr_range(self) -> int:
        return 0 if self.is_small else 2**40


def argument_for(given: Any) -> Any:
    """Return an argument that the JIT specializes as the signature says. `signatures.py` gives the forms."""
    if isinstance(given, list):
        return tuple(map(argument_for, given))
    if "value" in given:
        return given["value"]
    dtype, is_aligned = tl.str_to_ty(given["dtype"], None), given["is_aligned"]
    if given["kind"] == "pointer":
        return Tensor(dtype, is_aligned, given["is_small"])
    if given["kind"] == "descriptor":
        block = given["shape"]
        return TensorDescriptor(Tensor(dtype, True, True), block, [*[16] * (len(block) - 1), 1], block)
    if dtype.is_floating() or dtype.is_bool():
        return 0.5 if dtype.is_floating() else True
    return _LARGE.get(given["dtype"], 0) + (16 if is_aligned else 3)


class KnownArguments(Mapping[str, Any]):
    """What a heuristic is shown. A stand-in's value is made up, so a heuristic that needs one must not get it."""

    def __init__(self, constant: str, values: Mapping[str, Any], signature: Mapping[str, Any]) -> None:
        self._constant, self._values, self._signature = constant, values, signature
        # These are the arguments whose values the heuristic has read.
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        if name not in self._signature:
            return self._values[name]
        advice = f"list `constants.{self._constant}`"
        if isinstance(given := self._signature[name], dict) and "value" in given:
            self.read.add(name)
            return given["value"]
        if isinstance(given, dict) and given["kind"] != "scalar":
            return _Opaque(f"the heuristic for {self._constant} looks into the tensor {name}: {advice}")
        message = f"the heuristic for {self._constant} needs the value of {name}: give it one here, or {advice}"
        raise Mistake(message, "signature", name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class _Opaque:
    """A heuristic may ask whether a tensor is None, and nothing more."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattribute__(self, name: str) -> Any:
        raise Mistake(object.__getattribute__(self, "_message"), "signature")


def layers_of(kernel: Any) -> list[Any]:
    """List a kernel's autotuners and heuristics from the outermost in, and last the function that they wrap."""
    layers = [kernel]
    while not isinstance(layers[-1], JITFunction) and isinstance(getattr(layers[-1], "fn", None), KernelInterface):
        layers.append(layers[-1].fn)
    return layers
