"""Reads a job as a grid with a row for each kernel and a column for each target, a page at a time.

Paging takes a kernel's shards to have adjacent positions.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, func, select

from cache.index.bulk import batches
from cache.index.database import Database
from cache.index.schema import shards, task_needs, tasks
from farm.coordination.queueing.tasks import PIECE_KINDS
from farm.spec.status import JobSummary
from workers.spec.targets import TARGETS

PAGE_SHARDS = 2500
_BLOCK_KERNELS = 16
# A shard is `running` if it is queued and its task, or a piece of its model, is leased.
CellState = Literal["queued", "running", "hit", "compiled", "failed", "cancelled"]
StateFilter = Literal["queued", "hit", "compiled", "failed", "cancelled"]


class Cell(NamedTuple):
    position: int
    state: CellState


class Block(NamedTuple):
    """A few rows of the grid, each a kernel with a cell or a gap for each target.

    It is hashable, so that its HTML can be cached.
    """

    targets: tuple[str, ...]
    rows: tuple[tuple[str, tuple[Cell | None, ...]], ...]


@dataclass(frozen=True)
class GridPage:
    targets: list[str]
    blocks: list[Block]
    # This counts the shards that match the filter, on all pages.
    matches: int
    # Pages are numbered from 1.
    number: int
    last_number: int


def read_grid(database: Database, job: JobSummary, number: int, state: StateFilter | None, name: str) -> GridPage:
    """Read page `number`, from 1, of the shards in `state` whose kernel's name contains `name`.

    A kernel stays whole, on the page where it starts. A number past the end gives the last page.
    """
    of_job = select(shards.c.position, shards.c.kernel, shards.c.target, shards.c.state).where(shards.c.job == job.id)
    conditions = _conditions(state, name)
    with database.reading() as connection:
        counting = select(func.count()).where(shards.c.job == job.id, *conditions)
        matches = connection.execute(counting).scalar_one() if conditions else job.shards
        last_number = max(-(-matches // PAGE_SHARDS), 1)
        number = min(number, last_number)
        # The query also reads the shard before the page, and enough after it to finish a kernel.
        start = max((number - 1) * PAGE_SHARDS - 1, 0)
        # Without a filter, a shard's position is its offset, and the index can seek to it.
        query = of_job.where(*conditions).offset(start) if conditions else of_job.where(shards.c.position >= start)
        rows = connection.execute(query.order_by(shards.c.position).limit(PAGE_SHARDS + len(TARGETS))).all()
        running = set() if job.is_finished else running_positions(connection, job.id, database.clock())
    kernels: dict[str, dict[str, Cell]] = {}
    for position, kernel, target, stored_state in _whole_kernels(rows, is_first=number == 1):
        kernels.setdefault(kernel, {})[target] = Cell(position, cell_state(stored_state, position in running))
    columns = list(dict.fromkeys(itertools.chain.from_iterable(kernels.values())))
    blocks = [_block(some, columns) for some in batches(kernels.items(), _BLOCK_KERNELS)]
    return GridPage(columns, blocks, matches, number, last_number)


def cell_state(stored: Any, is_leased: bool) -> CellState:
    if stored in ("new", "queued"):
        return "running" if is_leased else "queued"
    state: CellState = stored
    return state


def running_positions(connection: Connection, job: str, now: float) -> set[int]:
    """Return the positions of the job's shards that are running now."""
    leased = select(tasks.c.key).where(tasks.c.leased_by.is_not(None), tasks.c.available_at > now)
    pieces = leased.where(tasks.c.kind.in_(PIECE_KINDS))
    active = leased.union(select(task_needs.c.key).where(task_needs.c.needed.in_(pieces)))
    # The job is compared in Python. Given it, the database may walk all of the job's shards and not the few leases.
    waiting = select(shards.c.job, shards.c.position).where(shards.c.key.in_(active), shards.c.state == "queued")
    return {position for owner, position in connection.execute(waiting) if owner == job}


def _conditions(state: StateFilter | None, name: str) -> list[ColumnElement[bool]]:
    conditions = [shards.c.kernel.icontains(name, autoescape=True)] if name else []
    if state == "failed":
        # This means the same as the state, and has a partial index.
        conditions.append(shards.c.failure.is_not(None))
    elif state:
        conditions.append(shards.c.state.in_(("new", "queued") if state == "queued" else (state,)))
    return conditions


def _whole_kernels(rows: Sequence[Any], *, is_first: bool) -> Sequence[Any]:
    """Drop the rest of the previous page's last kernel from the start, and cut the end after a whole kernel."""

    def end_of_kernel(index: int) -> int:
        while index < len(rows) and rows[index].kernel == rows[index - 1].kernel:
            index += 1
        return index

    if is_first:
        return rows[: end_of_kernel(PAGE_SHARDS)]
    # On a later page, `rows[0]` is the shard before the page.
    return rows[end_of_kernel(1) : end_of_kernel(PAGE_SHARDS + 1)]


def _block(kernels: Sequence[tuple[str, dict[str, Cell]]], columns: Sequence[str]) -> Block:
    used = set().union(*(cells for _, cells in kernels))
    targets = tuple(target for target in columns if target in used)
    return Block(targets, tuple((kernel, tuple(map(cells.get, targets))) for kernel, cells in kernels))
