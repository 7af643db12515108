"""Holds a program for a framework, and picks the code that serves arguments of given shapes.

A framework may keep a compiled graph for as long as it likes, and never says when it has dropped one. So a bound
program stays loaded until the process ends, and equal programs are bound once.
"""

import hashlib
import json
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from farm.errors import UsageError
from farm.runtime.calls.custom_calls import CustomCalls
from farm.runtime.devices.gpu import VENDORS
from farm.runtime.frameworks.result_shapes import NUMBERS, ResultShapes, Shape, Symbols

if TYPE_CHECKING:
    from farm.runtime.host_program import HostProgram

_MAX_32_BIT_ELEMENTS = 2**31 - 1
_bound: dict[str, "Binding"] = {}


class Binding:
    def __init__(self, program: "HostProgram", digest: str) -> None:
        self.program, self.digest = program, digest
        self.signature = program.metadata["signature"]
        self.dtypes, self.result_dtypes = program._inputs, program._outputs
        # The digest stands for these very functions, whatever is registered with the program later.
        self.custom_calls = CustomCalls()
        self.custom_calls.functions.update(program._custom_calls.functions)
        self.is_for_gpu = program.metadata["kind"] in VENDORS and not program.emulated
        # This maps each argument that the program can update in place to the result that it becomes.
        self.donations: dict[int, int] = {
            at: each["donated_to"] for at, each in enumerate(self.signature["arguments"]) if "donated_to" in each
        }
        if program._jit and program._jit.depends_on_values:
            raise UsageError(
                f"{self.signature['entry']} is compiled for the values of its arguments, which a framework does not "
                "know when it traces. Call the program directly, or fix those values with the option `argument_values`"
            )
        self._shapes = None if program._jit else ResultShapes(self.signature, program._executable.kernel)

    def code_for(self, shapes: Sequence[Shape], symbols: Symbols = NUMBERS) -> tuple["HostProgram", list[Shape]]:
        """Return the program or its variant that takes arguments of these shapes, and the shapes of its results."""
        variants = self.program._variants
        if self._shapes is None:
            assert variants
            variant = variants.general() or variants.choose(list(map(_stand_in, shapes, self.dtypes)), None)[0]
            return bind(variant).code_for(shapes, symbols)
        if variants and any(map(_is_too_large, shapes)):
            return bind(variants.with_64bit_indices()).code_for(shapes, symbols)
        results = self._shapes.of(shapes, symbols)
        if variants and any(map(_is_too_large, results)):
            return bind(variants.with_64bit_indices()).program, results
        return self.program, results


def bind(program: "HostProgram") -> Binding:
    """Return a program's binding. Its digest is the same in every process, so an exported graph can name it."""
    # Programs that differ in their registered functions are told apart, for this process only.
    functions = sorted((name, id(function)) for name, function in program._custom_calls.functions.items())
    parts = [program.key, sorted(program.metadata["artifacts"].items()), program.emulated, functions]
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    return _bound.get(digest) or _bound.setdefault(digest, Binding(program, digest))


def _stand_in(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return an array of this type that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), tuple(map(operator.index, shape)))


def _is_too_large(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape) and math.prod(shape) > _MAX_32_BIT_ELEMENTS
