"""The contract of every schedule.

A schedule is a frozen dataclass, and each instance is one configuration, such as `TiledMatmul(rows=64, ...)`.
It lists its configurations for a kernel and a target, and each of those emits the kernel's loops.

Nothing is tuned today: a build always takes the default, which is the first configuration that can be emitted. The
fields are plain numbers and booleans, so that a tuned configuration could be stored as JSON and be part of a key.
"""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, Self, TypeVar

from workers.compiler.kernels.kernel import Kernel

KernelT = TypeVar("KernelT", bound=Kernel)
TargetT = TypeVar("TargetT")
ContextT = TypeVar("ContextT")
ScheduleT = TypeVar("ScheduleT", bound="Schedule[Any, Any, Any]")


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
