"""The interface that the coordinator needs from a pool, and the descriptions of nodes and workers that users see."""

from concurrent.futures import Future
from typing import Literal, Protocol

from workers.spec.messages import Assignment, Message, Report

# A `resting` worker has given its CPU back to the cluster. A `refused` one has another toolchain, release or store than
# the server. A `failed` one could not start, or stopped answering.
WorkerState = Literal["starting", "idle", "busy", "resting", "failed", "refused"]


class Pool(Protocol):
    @property
    def size(self) -> int:
        """The number of assignments that can run at once. It changes as workers come and go."""

    def assign(self, assignment: Assignment) -> Future[Report]:
        """Start an assignment. A lost worker or an outage gives a report with a setback."""


class Node(Message):
    """A machine of the Ray cluster."""

    id: str
    host: str
    address: str
    cpus: int
    # This is the number of bytes that Ray offers to tasks.
    memory: int
    is_alive: bool


class Worker(Message):
    """One CPU of a Ray node."""

    # The name is HOST:PID while the worker has a process, and otherwise HOST.
    name: str
    node: str
    state: WorkerState
    # This says why the worker failed or was refused.
    problem: str | None = None
    # This digest covers all of the worker's tools.
    toolchain: str | None = None
    # These count the shards that it has built, the times that its process was lost, and the shards on which its
    # compiler crashed or was stopped at a limit.
    compiled: int = 0
    losses: int = 0
    crashes: int = 0
    # This is the peak memory of its compile process in bytes, as of its last result.
    memory: int | None = None
    # While it is busy, these are the keys of its assignment's first source. The assignment may have other sources too.
    building: tuple[str, ...] = ()

    @property
    def is_ready(self) -> bool:
        return self.state in ("idle", "busy")
