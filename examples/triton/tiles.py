"""What the kernels share."""

import triton
import triton.language as tl

# This many rows of tiles run side by side, so that they share their columns of the right operand in the L2 cache.
BAND = tl.constexpr(8)


@triton.jit
def tile_of_program(rows, columns):
    """Return the row and the column of this program's tile, in a grid of so many tiles."""
    band, place = tl.program_id(0) // (BAND * columns), tl.program_id(0) % (BAND * columns)
    height = min(rows - band * BAND, BAND)
    return band * BAND + place % height, place // height


@triton.jit
def load_tile(start, rows, columns, stride, row_count, column_count):
    """Load these rows and columns of a matrix, with zeros for what lies outside it."""
    is_inside = (rows[:, None] < row_count) & (columns[None, :] < column_count)
    return tl.load(start + rows[:, None] * stride + columns[None, :], is_inside, 0.0)
