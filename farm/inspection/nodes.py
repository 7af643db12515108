"""Ray's nodes, their workers, and the shards that those are on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import select

from cache.index.bulk import among
from cache.index.database import Database
from cache.index.schema import shards
from farm.spec.status import WorkerStatus
from workers.pools.pool import Node


@dataclass(frozen=True)
class Current:
    job: str
    position: int
    kernel: str
    targets: list[str]


@dataclass
class Machine:
    id: str
    host: str
    # None for a node of a Ray that another server has to itself.
    node: Node | None
    workers: list[tuple[WorkerStatus, Current | None]] = field(default_factory=list)


def machines(database: Database, nodes: Sequence[Node], workers: Sequence[WorkerStatus]) -> list[Machine]:
    """Living nodes first."""
    keys = {key for worker in workers for key in worker.building}
    # What a worker is on is known a moment late, by when the shard may have ended.
    query = select(shards.c.key, shards.c.job, shards.c.position, shards.c.kernel, shards.c.target).where(
        among(shards.c.key, keys), shards.c.state.in_(("queued", "compiled"))
    )
    with database.reading() as connection:
        by_key = {row.key: row for row in connection.execute(query.order_by(shards.c.state))}
    found = {node.id: Machine(node.id, node.host, node) for node in nodes}
    for worker in workers:
        own = [by_key[key] for key in worker.building if key in by_key]
        current = Current(own[0].job, own[0].position, own[0].kernel, [row.target for row in own]) if own else None
        machine = found.setdefault(worker.node, Machine(worker.node, worker.name.partition(":")[0], None))
        machine.workers.append((worker, current))
    return sorted(found.values(), key=lambda each: (bool(each.node and not each.node.is_alive), each.host, each.id))
