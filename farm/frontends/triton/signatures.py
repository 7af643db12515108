"""Reads the key `signature`, which says of each argument what Triton's JIT would learn from a call.

    "*fp16"             {"kind": "pointer", "dtype": "fp16", "is_aligned": True, "is_small": True}
    "i32:16"            {"kind": "scalar", "dtype": "i32", "is_aligned": True}
    4096                {"value": 4096}

The forms on the right go to the child process, which makes a stand-in of each.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from farm.runtime.calls.formulas import evaluate
from farm.spec.kernels import BadOption
from workers.spec.languages.triton import DTYPES
from workers.spec.spelling import suggest

_FORM = re.compile(r"(?P<pointer>\*?)(?P<dtype>\w+)(\[(?P<shape>.*)\])?(?P<traits>(:\w+)*)", re.ASCII)
_DESCRIPTOR = re.compile(r"tensordesc<(?P<dtype>\w+)\[(?P<shape>.+)\]>", re.ASCII)
_EXAMPLES = '"*fp16", "*fp32:unaligned", "i32", "i32:16", "None" or a number'
# NumPy's and PyTorch's names are taken too, and the JIT calls a boolean `u1`.
_SPELLINGS = {**{name: short for short, name in reversed(DTYPES.items())}, **{each: each for each in DTYPES}}
_SPELLINGS |= {"bool": "u1", "i1": "u1", "uint8": "u8"}


class Signature:
    def __init__(self, given: Mapping[str, Any], dtypes: Mapping[str, Any], constants: Mapping[str, Any]) -> None:
        """`dtypes` names element types. A shape may use the `constants`, and the arguments that are numbers."""
        self._dtypes = dtypes
        self._numbers = {**constants, **{name: each for name, each in given.items() if isinstance(each, int)}}
        # This has the shapes of those tensors that have one, and the values of the numbers.
        self.examples: dict[str, Any] = {}
        self.forms = {}
        for name, each in given.items():
            try:
                self.forms[name] = self._form(name, each)
            except ValueError as error:
                raise BadOption(f"`signature.{name[:80]}`: {error}", ("signature", name)) from None

    def _form(self, name: str, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [self._form(f"{name}[{number}]", each) for number, each in enumerate(given)]
        if given is None or given == "None":
            return {"value": None}
        if isinstance(given, int | float):
            if not (-(2**63) <= given < 2**63 and math.isfinite(given)):
                raise ValueError("a number here is finite, and fits a signed integer of 64 bits")
            self.examples[name] = given
            return {"value": given}
        text = given.strip() if isinstance(given, str) else ""
        if descriptor := _DESCRIPTOR.fullmatch(text):
            form = {"kind": "descriptor", "dtype": self._dtype(descriptor["dtype"]), "is_aligned": True}
            return form | {"shape": evaluate(descriptor["shape"], self._numbers)}
        if not (match := _FORM.fullmatch(text)) or text.isdigit():
            raise ValueError(f"{given!a:.80} is not a type such as {_EXAMPLES}")
        dtype, traits = self._dtype(match["dtype"]), set(match["traits"].split(":")[1:])
        if not match["pointer"]:
            if match["shape"] is not None or traits - ({"16"} if "int" in DTYPES[dtype] else set()):
                raise ValueError("a number has no shape, and only an integer may end in `:16`")
            return {"kind": "scalar", "dtype": dtype, "is_aligned": bool(traits)}
        if traits - {"16", "unaligned", "large"}:
            raise ValueError("a pointer may end in `:unaligned` and in `:large`")
        if match["shape"] is not None:
            self.examples[name] = shape = tuple(evaluate(match["shape"], self._numbers))
            if not all(0 < size < 2**40 for size in shape):
                raise ValueError(f"the shape {list(shape)!a:.200} has a size that is not positive, or is too large")
            bits = int(re.findall(r"\d+", dtype)[0])
            traits |= {"large"} if math.prod(shape) * -(-bits // 8) >= 2**31 else set()
        return {
            "kind": "pointer",
            "dtype": dtype,
            "is_aligned": "unaligned" not in traits,
            "is_small": "large" not in traits,
        }

    def _dtype(self, name: str) -> str:
        if (name := str(self._dtypes.get(name, name))) not in _SPELLINGS:
            advice = suggest(name[:80], [*self._dtypes, *DTYPES], f"The types are {', '.join(DTYPES)}.")
            raise ValueError(f"unknown type {name[:80]!a}. {advice}")
        return _SPELLINGS[name]
