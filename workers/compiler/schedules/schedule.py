"""The contract of every schedule.

A schedule is a frozen dataclass, and each instance is one configuration, such as `TiledMatmul(rows=64, ...)`.
It lists its configurations for a kernel and a target, and each of those emits the kernel's loops.

A build takes the default, which is the first configuration that can be emitted, unless the option `tuning` picks
another of them: see `tuning.py`. So every configuration that is offered must be right, and not only the first.
"""

import abc
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from workers.compiler.kernels.kernel import Kernel

KernelT = TypeVar("KernelT", bound=Kernel)
TargetT = TypeVar("TargetT")
ContextT = TypeVar("ContextT")
ScheduleT = TypeVar("ScheduleT", bound="Schedule[Any, Any, Any]")
# A knob lists changes that exclude each other. Each change has new values for the same fields.
Knob: TypeAlias = list[dict[str, Any]]


def knob(field: str, values: Iterable[object]) -> Knob:
    return [{field: value} for value in dict.fromkeys(values)]


@dataclasses.dataclass(frozen=True)
class Schedule(abc.ABC, Generic[KernelT, TargetT, ContextT]):
    # `candidates` is asked only about kernels of these types.
    kernel_types: ClassVar[tuple[type[Kernel], ...]]

    @classmethod
    @abc.abstractmethod
    def candidates(cls, kernel: KernelT, target: TargetT) -> Iterator[Self]:
        """Yield the configurations that fit the kernel and the target, best guess first, or none at all."""

    @abc.abstractmethod
    def emit(self, kernel: KernelT, context: ContextT) -> object:
        """Emit the kernel's loops at the current insertion point."""

    def knobs(self, kernel: KernelT, target: TargetT) -> list[Knob]:
        """Return the changes to this configuration that are worth timing. Any mix of one from each knob must fit.

        This offers a product of choices, which would be too long for `candidates`. No two knobs share a field.
        """
        return []

    def to_json(self) -> dict[str, Any]:
        return {"schedule": type(self).__name__, **dataclasses.asdict(self)}


class Registry(Generic[ScheduleT]):
    """The schedules of one kind of processor, in order of preference."""

    def __init__(self, *schedules: type[ScheduleT]) -> None:
        self._schedules = {schedule.__name__: schedule for schedule in schedules}

    def candidates(self, kernel: Kernel, target: object) -> Iterator[ScheduleT]:
        """Yield every schedule's configurations for the kernel. A build times none of them.

        A GPU build takes the first, so a GPU schedule must offer only what it can emit. A CPU build goes on to the next
        if emitting one raises `CannotVectorize`.
        """
        for schedule in self._schedules.values():
            if isinstance(kernel, schedule.kernel_types):
                yield from schedule.candidates(kernel, target)

    def from_json(self, stored: dict[str, Any]) -> ScheduleT:
        fields = dict(stored)
        return self._schedules[fields.pop("schedule")](**fields)
