"""Groups the workers by Ray node, with the shards that each is building, for the dashboard's page of workers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import select

from cache.index.bulk import among
from cache.index.database import Database
from cache.index.schema import shards, task_needs
from farm.spec.status import WorkerStatus
from workers.pools.pool import Node


@dataclass(frozen=True)
class CurrentWork:
    """The kernel that a worker is building. `position` is that of the first of its shards."""

    job: str
    position: int
    kernel: str
    targets: list[str]


@dataclass
class Machine:
    id: str
    host: str
    # This is None for a node of another server's private Ray, which this server cannot see.
    node: Node | None
    workers: list[tuple[WorkerStatus, CurrentWork | None]] = field(default_factory=list)


def machines(database: Database, nodes: Sequence[Node], workers: Sequence[WorkerStatus]) -> list[Machine]:
    """List the nodes with their workers, living nodes first."""
    keys = {key for worker in workers for key in worker.building}
    # A worker's keys are known a moment late, so their shards may have been compiled by now.
    columns = (shards.c.job, shards.c.position, shards.c.kernel, shards.c.target)
    query = select(shards.c.key, *columns).where(among(shards.c.key, keys), shards.c.state.in_(("queued", "compiled")))
    # A piece of a model is shown as a shard that needs it.
    of_pieces = select(task_needs.c.needed, *columns).where(
        among(task_needs.c.needed, keys), shards.c.key == task_needs.c.key, shards.c.state == "queued"
    )
    with database.reading() as connection:
        # `queued` sorts after `compiled`, so a shard that is waiting now replaces an earlier job's of the same key.
        by_key = {row.key: row for row in connection.execute(query.order_by(shards.c.state))}
        by_key = {row.needed: row for row in connection.execute(of_pieces)} | by_key
    by_node = {node.id: Machine(node.id, node.host, node) for node in nodes}
    for worker in workers:
        current = None
        if building := [by_key[key] for key in worker.building if key in by_key]:
            first = building[0]
            targets = list(dict.fromkeys(row.target for row in building))
            current = CurrentWork(first.job, first.position, first.kernel, targets)
        machine = by_node.setdefault(worker.node, Machine(worker.node, worker.name.partition(":")[0], None))
        machine.workers.append((worker, current))
    return sorted(by_node.values(), key=lambda each: (bool(each.node and not each.node.is_alive), each.host, each.id))
