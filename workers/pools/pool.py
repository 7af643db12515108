"""What a coordinator needs of a pool."""

from concurrent.futures import Future
from typing import Literal, Protocol

from workers.spec.messages import Assignment, Message, Report

WorkerState = Literal["starting", "idle", "busy", "resting", "failed", "refused"]


class Pool(Protocol):
    @property
    def size(self) -> int:
        """How many assignments run at once, as of now."""

    def assign(self, assignment: Assignment) -> Future[Report]: ...


class Node(Message):
    id: str
    host: str
    address: str
    cpus: int
    # In bytes, as Ray offers it to tasks.
    memory: int
    is_alive: bool


class Worker(Message):
    """One CPU of a Ray node."""

    # HOST:PID while it has a process, and otherwise HOST.
    name: str
    node: str
    state: WorkerState
    # Why it failed or was refused.
    problem: str | None = None
    # A digest over all of its tools.
    toolchain: str | None = None
    # Shards that it has built, times that its process was lost, and shards on which its compiler died or was ended.
    compiled: int = 0
    losses: int = 0
    crashes: int = 0
    # The most bytes that its compile process has held, as of its last result.
    memory: int | None = None
    # The keys of the kernel that it is on.
    building: tuple[str, ...] = ()

    @property
    def is_ready(self) -> bool:
        return self.state in ("idle", "busy")
