"""The messages between the server, Ray's driver and the actors."""

from typing import Self

from workers.pools.pool import Node, Worker
from workers.sandbox.fork_client import COMPILER
from workers.spec.messages import Limits, Message, Report

# Raise this when any message changes. A worker of another version is refused.
VERSION = 9
# The server sends the driver these frames, as msgpack lists: [BACKLOG, shards], and
# [ASSIGN, id, Assignment, the keys of its first batch].
ASSIGN, BACKLOG = "assign", "backlog"
# The driver sends back [REPORT, the assignment's id, Report], [STATE, ClusterState] and, if it fails, [ERROR, reason].
REPORT, STATE, ERROR = "report", "state", "error"


class RayOptions(Message):
    # This is the HOST:PORT of a cluster's head. Without one, the pool starts a private Ray.
    address: str | None = None
    # A private Ray has exactly this many workers. On a cluster, the pool takes at most this many CPUs.
    workers: int
    # A cluster gets a CPU back when its worker has had nothing to do for this long.
    idle_seconds: float = 300
    limits: Limits = Limits()
    # These are the store's URL, and the id in its marker, by which a worker proves that it sees the same store.
    store: str
    store_id: str
    compiler: str = COMPILER


class Tally(Message):
    """What the driver needs to know of a report, which it passes on without unpacking."""

    is_loss: bool
    compiled: int
    crashes: int
    memory: int

    @classmethod
    def of(cls, report: Report) -> Self:
        # A shard's entry is the only kind with no namespace, and one that was only given weights took no time.
        built = [each for each in report.results if each.entries and "namespace" not in each.entries[0].parts]
        crashed = [each for each in report.results if each.failure and each.failure.kind == "crash"]
        return cls(
            is_loss=report.setback == "loss",
            compiled=sum(each.seconds > 0 for each in built),
            crashes=len(crashed) + report.retried_crashes,
            memory=report.results[-1].peak_memory if report.results else 0,
        )


class ClusterState(Message):
    nodes: tuple[Node, ...] = ()
    workers: tuple[Worker, ...] = ()
