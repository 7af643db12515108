"""Compiles a kernel's IR while its program runs, and holds the variants that result. docs/jit.md has the rules.

A variant is the kernel compiled for the device at hand, with some facts about its arguments fixed: an argument's rank,
its shape or its value. The compiler has recorded the least that must be fixed for each argument, and the option
`specialize` may ask for more. A kernel that was built ahead of time has at most one variant, with 64-bit indices.
"""

import os
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from farm.errors import ArgumentError, ArtifactError
from farm.runtime import full_install, machine
from farm.runtime.artifact_folder import Description
from farm.runtime.calls.call import value_of
from farm.runtime.devices.device_array import Tensor
from farm.runtime.devices.gpu import gpu_for
from farm.runtime.devices.weights import LoadedWeight

if TYPE_CHECKING:
    from farm.runtime.host_program import HostProgram

JIT_FORMAT = 1
# A variant is compiled without these options, so that it has the key of the same kernel built ahead of time.
_NOT_INHERITED = ("host_triple", "jit", "max_variants", "specialize")
# An argument whose value must be compiled in may have this many elements.
_MAX_NEEDED_VALUES = 64
# With `specialize="values"`, an integer argument of at most this many elements is compiled in too.
_MAX_WANTED_VALUES = 16
_MAX_REMEMBERED_CHOICES = 256


class _Need(IntEnum):
    """How much of an argument is fixed. Each level includes those before it."""

    NOTHING = 0
    RANK = 1
    SHAPE = 2
    VALUE = 3


class _Fact(NamedTuple):
    """What a variant has fixed about one argument."""

    need: _Need
    # This is the shape, with None for a size that stays dynamic, or the value.
    fixed_to: tuple[int | None, ...] | int | None = None


_Facts = tuple[_Fact, ...]


class Variants:
    """One program's variants. It holds at most `max_variants`, and drops the least recently used."""

    def __init__(
        self, description: Description, source: bytes, weights: Mapping[str, LoadedWeight], is_emulated: bool
    ) -> None:
        self._weights = weights
        self._is_emulated = is_emulated
        self._description = description
        self._source = source
        signature, options = description["signature"], description["options"]
        record = description.get("jit", {"format": JIT_FORMAT, "needs": []})
        if record["format"] != JIT_FORMAT:
            raise ArtifactError(
                f"the kernel has JIT format {record['format']}, and this kernel-farm reads 1: upgrade it"
            )
        self._needs = [_Need[name.upper()] for name in record["needs"]]
        # An unranked argument has None for its shape, and a dynamic dimension has None for its size.
        self._declared_shapes = [each["shape"] for each in signature["arguments"]]
        self._specialize, self._max_variants = options["specialize"], options["max_variants"]
        # An option numbers the arguments as the source does, so its positions skip those that are compiled in already.
        fixed = {each["position"] for each in signature.get("fixed_arguments", ())}
        self._positions = [at for at in range(len(self._declared_shapes) + len(fixed)) if at not in fixed]
        # These are the variants that were last chosen for calls on the host, by their arguments' shapes.
        self.by_shapes: dict[tuple[tuple[int, ...], ...], HostProgram] = {}
        # The most recently used variant comes last.
        self._held: dict[Hashable, HostProgram] = {}
        self._make_locks()
        _LIVING.add(self)

    def _make_locks(self) -> None:
        self._holding, self._compiling = threading.Lock(), threading.Lock()

    @property
    def programs(self) -> list["HostProgram"]:
        with self._holding:
            return list(self._held.values())

    @property
    def depends_on_values(self) -> bool:
        return _Need.VALUE in self._needs or self._specialize == "values"

    def target_on(self, ordinal: int | None) -> str:
        """Return the target to compile for, on this GPU or with None on the current one.

        A GPU kernel raises RunError if there is no GPU, unless it is emulated. A CPU kernel gets this machine's best.
        """
        kind, built_for = self._description["kind"], self._description["target"]
        if kind in ("cpu", "sim") or self._is_emulated:
            return machine.cpu_targets()[0] if kind == "cpu" else built_for
        architecture = gpu_for(kind, ordinal).architecture
        # A device never reports a suffix, as in sm_90a, so one that the kernel was built with is kept.
        return built_for if built_for in (f"{architecture}a", f"{architecture}f") else architecture

    def with_64bit_indices(self) -> "HostProgram":
        """Return the variant for tensors that are too large for 32-bit indices."""
        changes = {"index_64bit": True, "jit_i64_indexed_for_large_tensors": False}
        return self._variant("64-bit", self._description["target"], changes)

    def general(self) -> "HostProgram | None":
        """Return the variant that serves every call, or None if each call must fix something."""
        if any(self._needs) or self._specialize != "needed":
            return None
        return self._specialized(self.target_on(None), (_Fact(_Need.NOTHING),) * len(self._needs))

    def choose(self, tensors: Sequence[Tensor], ordinal: int | None) -> tuple["HostProgram", list[int]]:
        """Return a variant for this call, and the numbers of the arguments that are not compiled into it."""
        target, facts = self.target_on(ordinal), self._facts(tensors, self._wanted(tensors))
        # Once only one place is left, a new variant fixes just what it must, so that it serves the most calls.
        if (target, facts) not in self._held and len(self._held) >= self._max_variants - 1:
            facts = self._facts(tensors, self._needs)
        variant = self._specialized(target, facts)
        if not self.depends_on_values and (self._is_emulated or self._description["kind"] in ("cpu", "sim")):
            if len(self.by_shapes) >= _MAX_REMEMBERED_CHOICES:
                self.by_shapes.clear()
            self.by_shapes[tuple(tensor.shape for tensor in tensors)] = variant
        return variant, [at for at, fact in enumerate(facts) if fact.need != _Need.VALUE]

    def _wanted(self, tensors: Sequence[Tensor]) -> list[_Need]:
        """Return how much of each argument the option `specialize` would like to have fixed."""

        def wanted_for(tensor: Tensor) -> _Need:
            is_index = tensor.dtype.name in ("int32", "int64") and tensor.ndim <= 1
            is_small = is_index and tensor.size <= _MAX_WANTED_VALUES
            return _Need.VALUE if is_small and self._specialize == "values" else _Need.SHAPE

        if self._specialize == "needed":
            return self._needs
        return [max(need, wanted_for(tensor)) for need, tensor in zip(self._needs, tensors, strict=True)]

    def _facts(self, tensors: Sequence[Tensor], needs: Sequence[_Need]) -> _Facts:
        return tuple(map(self._fact, range(len(tensors)), tensors, needs))

    def _fact(self, number: int, tensor: Tensor, need: _Need) -> _Fact:
        if need == _Need.NOTHING:
            return _Fact(need)
        declared = self._declared_shapes[number]
        declared = (None,) * tensor.ndim if declared is None else tuple(declared)
        pairs = zip(declared, tensor.shape, strict=False)
        if len(declared) != tensor.ndim or any(size not in (None, actual) for size, actual in pairs):
            wanted = str(list(declared)).replace("None", "?")
            raise ArgumentError(f"argument {number} has shape {list(tensor.shape)}, but the kernel takes {wanted}")
        if need != _Need.VALUE:
            return _Fact(need, declared if need == _Need.RANK else tensor.shape)
        if tensor.ndim > 1 or tensor.size > _MAX_NEEDED_VALUES:
            problem = f"is compiled in, so it is a scalar or at most {_MAX_NEEDED_VALUES} numbers"
            raise ArgumentError(f"argument {number} {problem}, not of shape {list(tensor.shape)}")
        value = value_of(tensor)
        return _Fact(need, tuple(map(int, value)) if tensor.ndim else int(value))

    def _specialized(self, target: str, facts: _Facts) -> "HostProgram":
        """Return the variant with these facts, which reach the compiler as `argument_shapes` and `argument_values`."""
        if (held := self._use((target, facts))) is not None:
            return held
        changes = {}
        for option, needs in (("argument_shapes", (_Need.RANK, _Need.SHAPE)), ("argument_values", (_Need.VALUE,))):
            added = [
                f"{position}={list(fixed) if isinstance(fixed, tuple) else fixed}".replace("None", "?")
                for position, (need, fixed) in zip(self._positions, facts, strict=True)
                if need in needs
            ]
            changes[option] = ",".join(filter(None, [self._description["options"][option], *added]))
        return self._variant((target, facts), target, changes)

    def _use(self, key: Hashable) -> "HostProgram | None":
        """Return a variant if it is held, and mark it as the most recently used."""
        with self._holding:
            if key in self._held:
                self._held[key] = self._held.pop(key)
            return self._held.get(key)

    def _variant(self, key: Hashable, target: str, changes: dict[str, Any]) -> "HostProgram":
        """Return the variant that is held under `key`, or else compile it with these changes to the options."""
        with self._compiling:
            if (program := self._use(key)) is None:
                program = self._compile(target, changes)
                with self._holding:
                    self._held[key] = program
                    if len(self._held) > self._max_variants:
                        del self._held[next(iter(self._held))]
                        self.by_shapes.clear()
            return program

    def _compile(self, target: str, changes: dict[str, Any]) -> "HostProgram":
        options = {name: each for name, each in self._description["options"].items() if name not in _NOT_INHERITED}
        options |= changes | {"emulate": self._is_emulated}
        entry = self._description["signature"]["entry"]
        # The IR only declares the kernel's weights, so that a variant is the same for all their values.
        return full_install.compile_for_device(entry, self._source, target, options)._borrowing(self._weights)


def _unlock_all() -> None:
    """Give a forked child new locks, since a thread that held one in the parent does not exist there to release it."""
    for variants in _LIVING:
        variants._make_locks()


_LIVING: weakref.WeakSet[Variants] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_all)
