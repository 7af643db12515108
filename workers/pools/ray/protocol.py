"""The messages between the server, Ray's driver and the actors."""

from workers.pools.pool import Node, Worker
from workers.sandbox.fork_client import COMPILER
from workers.spec.messages import Limits, Message

# Raise this when any message changes. A worker of another version is refused.
VERSION = 9
# The server sends the driver these frames, as msgpack lists: [ASSIGN, id, Assignment] and [BACKLOG, shards].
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


class ClusterState(Message):
    nodes: tuple[Node, ...] = ()
    workers: tuple[Worker, ...] = ()
