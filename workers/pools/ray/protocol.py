"""What the server, Ray's driver and the actors say to each other."""

from workers.pools.pool import Node, Worker
from workers.sandbox.fork_client import COMPILER
from workers.spec.messages import Limits, Message

# Raise it when any message changes. A worker of another version is refused.
VERSION = 5
# Frames are msgpack lists that start with one of these.
ASSIGN, BACKLOG = "assign", "backlog"
REPORT, CENSUS, ERROR = "report", "census", "error"


class RayOptions(Message):
    # HOST:PORT of a cluster's head. Without one, the pool starts a Ray of its own.
    address: str | None = None
    # A Ray of its own has exactly this many. Of a cluster, it takes at most this many.
    workers: int
    # A cluster gets a CPU back when its worker has had nothing to do for this long.
    idle_seconds: float = 300
    limits: Limits = Limits()
    store: str
    store_id: str
    compiler: str = COMPILER


class ClusterState(Message):
    nodes: tuple[Node, ...] = ()
    workers: tuple[Worker, ...] = ()
