"""Compiles a kernel's IR while its program runs, and holds the variants that result."""

import os
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from farm.errors import ArgumentError, ArtifactError
from farm.runtime import full_install, machine
from farm.runtime.artifact_folder import Description
from farm.runtime.calls.call import value_of
from farm.runtime.devices.device import Tensor
from farm.runtime.devices.drivers import driver_for

if TYPE_CHECKING:
    from farm.runtime.program import Program

JIT_FORMAT = 1
# A variant has the key of a kernel that was built ahead of time without these.
_NOT_INHERITED = ("host_triple", "jit", "max_variants", "specialize")
_NOTHING, _RANK, _SHAPE, _VALUE = _NEEDS = range(4)
_NEED_NAMES = ("nothing", "rank", "shape", "value")
_MAX_NEEDED_VALUES, _MAX_WANTED_VALUES = 64, 16

# For each argument: how much of it is fixed, and to what.
_Facts = tuple[tuple[int, Any], ...]


class Variants:
    def __init__(self, description: Description, source: bytes, is_emulated: bool) -> None:
        self._is_emulated = is_emulated
        self._description = description
        self._source = source
        signature, options = description["signature"], description["options"]
        record = description.get("jit", {"format": JIT_FORMAT, "needs": []})
        if record["format"] != JIT_FORMAT:
            raise ArtifactError(
                f"the kernel has JIT format {record['format']}, and this kernel-farm reads 1: upgrade it"
            )
        self._needs = [_NEED_NAMES.index(name) for name in record["needs"]]
        self._declared = [each["shape"] for each in signature["arguments"]]
        self._specialize, self._limit = options["specialize"], options["max_variants"]
        # Options count the arguments that are compiled in too.
        fixed = {each["position"] for each in signature.get("fixed_arguments", ())}
        self._positions = [at for at in range(len(self._declared) + len(fixed)) if at not in fixed]
        self._targets: dict[int, str] = {}
        # The one that was used last comes last.
        self._held: dict[Hashable, Program] = {}
        self._make_locks()
        _LIVING.add(self)

    def _make_locks(self) -> None:
        self._holding, self._compiling = threading.Lock(), threading.Lock()

    @property
    def programs(self) -> list["Program"]:
        with self._holding:
            return list(self._held.values())

    @property
    def goes_by_values(self) -> bool:
        return _VALUE in self._needs or self._specialize == "values"

    def target_on(self, ordinal: int | None) -> str:
        """Raises if there is no such device. None stands for the caller's current one."""
        kind, own = self._description["kind"], self._description["target"]
        if kind in ("cpu", "sim") or self._is_emulated:
            return machine.cpu_targets()[0] if kind == "cpu" else own
        driver = driver_for(kind, ordinal)
        if driver.ordinal not in self._targets:
            found = driver.architecture()
            self._targets[driver.ordinal] = own if own in (f"{found}a", f"{found}f") else found
        return self._targets[driver.ordinal]

    def wide(self) -> "Program":
        """With 64-bit indices, and otherwise the same."""
        changes = {"index_64bit": True, "jit_i64_indexed_for_large_tensors": False}
        return self._variant("wide", self._description["target"], changes)

    def general(self) -> "Program | None":
        """The one that serves every call, if there can be one."""
        if any(self._needs) or self._specialize != "needed":
            return None
        return self._specialized(self.target_on(None), ((_NOTHING, None),) * len(self._needs))

    def choose(self, tensors: Sequence[Tensor], ordinal: int | None) -> tuple["Program", list[int]]:
        """A variant for this call, and the numbers of the arguments that it still takes."""
        target, facts = self.target_on(ordinal), self._facts(tensors, self._wanted(tensors))
        # The last place is kept for the variant that fixes the least, and so serves the most.
        if (target, facts) not in self._held and len(self._held) >= self._limit - 1:
            facts = self._facts(tensors, self._needs)
        return self._specialized(target, facts), [at for at, (need, _) in enumerate(facts) if need != _VALUE]

    def _wanted(self, tensors: Sequence[Tensor]) -> list[int]:
        def wish(tensor: Tensor) -> int:
            is_index = tensor.dtype.name in ("int32", "int64") and tensor.ndim <= 1
            is_small = is_index and tensor.size <= _MAX_WANTED_VALUES
            return _VALUE if is_small and self._specialize == "values" else _SHAPE

        if self._specialize == "needed":
            return self._needs
        return [max(need, wish(tensor)) for need, tensor in zip(self._needs, tensors, strict=True)]

    def _facts(self, tensors: Sequence[Tensor], needs: Sequence[int]) -> _Facts:
        return tuple(map(self._fact, range(len(tensors)), tensors, needs))

    def _fact(self, number: int, tensor: Tensor, need: int) -> tuple[int, Any]:
        if need == _NOTHING:
            return need, None
        declared = self._declared[number]
        declared = (None,) * tensor.ndim if declared is None else tuple(declared)
        pairs = zip(declared, tensor.shape, strict=False)
        if len(declared) != tensor.ndim or any(size not in (None, own) for size, own in pairs):
            wanted = str(list(declared)).replace("None", "?")
            raise ArgumentError(f"argument {number} has shape {list(tensor.shape)}, but the kernel takes {wanted}")
        if need != _VALUE:
            return need, declared if need == _RANK else tensor.shape
        if tensor.ndim > 1 or tensor.size > _MAX_NEEDED_VALUES:
            problem = f"is compiled in, so it is a scalar or at most {_MAX_NEEDED_VALUES} numbers"
            raise ArgumentError(f"argument {number} {problem}, not of shape {list(tensor.shape)}")
        value = value_of(tensor)
        return need, tuple(map(int, value)) if tensor.ndim else int(value)

    def _specialized(self, target: str, facts: _Facts) -> "Program":
        if (held := self._use((target, facts))) is not None:
            return held
        changes = {}
        for option, needs in (("argument_shapes", (_RANK, _SHAPE)), ("argument_values", (_VALUE,))):
            added = [
                f"{position}={list(fact) if isinstance(fact, tuple) else fact}".replace("None", "?")
                for position, (need, fact) in zip(self._positions, facts, strict=True)
                if need in needs
            ]
            changes[option] = ",".join(filter(None, [self._description["options"][option], *added]))
        return self._variant((target, facts), target, changes)

    def _use(self, key: Hashable) -> "Program | None":
        with self._holding:
            if key in self._held:
                self._held[key] = self._held.pop(key)
            return self._held.get(key)

    def _variant(self, key: Hashable, target: str, changes: dict[str, Any]) -> "Program":
        with self._compiling:
            if (program := self._use(key)) is None:
                program = self._compile(target, changes)
                with self._holding:
                    self._held[key] = program
                    if len(self._held) > self._limit:
                        del self._held[next(iter(self._held))]
            return program

    def _compile(self, target: str, changes: dict[str, Any]) -> "Program":
        options = {name: each for name, each in self._description["options"].items() if name not in _NOT_INHERITED}
        options |= changes | {"emulate": self._is_emulated}
        return full_install.compile_for_device(self._description["signature"]["entry"], self._source, target, options)


def _unlock_all() -> None:
    """A thread that was compiling a variant does not exist in a forked child, and would never let go."""
    for variants in _LIVING:
        variants._make_locks()


_LIVING: weakref.WeakSet[Variants] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_all)
