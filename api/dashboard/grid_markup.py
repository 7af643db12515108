"""Renders one block of a job's grid: a table with a row for each kernel and a column for each target.

This is Python and not a template, since Jinja takes five times as long over thousands of cells.
"""

import functools

from markupsafe import Markup, escape

from api.dashboard.formatting import SIGNS
from farm.inspection.grid import Block, Cell


def _cell(job: str, cell: Cell | None) -> str:
    if cell is None:
        return "<td>"
    position, state = cell
    link = f"/jobs/{job}/shards/{position}"
    return f'<td><a class="{state}" href="{link}" aria-label="{state}" tabindex="-1">{SIGNS[state]}</a>'


@functools.lru_cache(maxsize=1024)
def block_markup(job: str, block: Block) -> Markup:
    """Return a block's HTML. It is cached, since few blocks change from one update to the next.

    Only the kernels' names come from users, so only they are escaped.
    """
    heads = "".join(f'<th scope="col">{target}' for target in block.targets)
    rows = "".join(
        f'<tr data-key="{name}"><th scope="row" title="{name}">{name}{"".join(_cell(job, cell) for cell in cells)}'
        for name, cells in ((str(escape(kernel)), cells) for kernel, cells in block.rows)
    )
    return Markup(f"<table><thead><tr><td>{heads}<tbody>{rows}</table>")
