"""The geometry of a sliding window, which pooling and convolution share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.frontend.graph.flow import Values, for_loop
from workers.compiler.frontend.ops.movement.slices import dilated_size, undilated
from workers.compiler.frontend.ops.op import TensorOp
from workers.compiler.ir.integers import Bit, Index, Int, all_of, product, unflatten

# A loop over a window is unrolled up to this length.
_MAX_UNROLLED = 4


@dataclass(frozen=True)
class WindowAxis:
    """How a window slides along one dimension of its operand."""

    size: Int
    window: Int
    stride: Int
    # The padding before and after the operand. It may be negative.
    low: Int
    high: Int
    # The distance between the operand's elements, and that between the window's.
    base_dilation: Int
    window_dilation: Int
    # This promises that no window covers padding, where dynamic amounts of it do not show that.
    is_padded: bool = False
    # This is the number of positions, where the other numbers are dynamic and the program's types say what it is.
    positions: int | None = None

    def with_numbers(self, change: Callable[[Int], Int]) -> "WindowAxis":
        """Return the axis with a function, such as a conversion, applied to each of its numbers."""
        numbers = (self.size, self.window, self.stride, self.low, self.high, self.base_dilation, self.window_dilation)
        size, window, stride, low, high, base_dilation, window_dilation = map(change, numbers)
        return WindowAxis(
            size, window, stride, low, high, base_dilation, window_dilation, self.is_padded, self.positions
        )

    def count_positions(self) -> Int:
        """Return how many positions the window takes, which is the result's size."""
        if self.positions is not None:
            return Int(self.positions)
        padded = dilated_size(self.size, self.base_dilation) + self.low + self.high
        room = padded - dilated_size(self.window, self.window_dilation)
        return ((room >= 0) & (padded > 0)).select(room // self.stride.at_least(1) + 1, 0)

    @property
    def is_always_inside(self) -> bool:
        """Whether it is known that no window covers padding, or a hole between dilated elements."""
        amounts = (self.low, self.high, self.base_dilation - 1)
        return self.is_padded or all(each.known is not None and each.known <= 0 for each in amounts)

    @property
    def is_trivial(self) -> bool:
        """Whether it is known that each position has just the operand's element at that position."""
        ones = (self.window, self.stride, self.base_dilation, self.low + 1, self.high + 1)
        return all(each.is_exactly(1) for each in ones)

    def source(self, position: Int, offset: Int) -> tuple[Bit, Int]:
        """Return whether an offset into the window at `position` falls on an element of the operand, and on which."""
        coordinate = position * self.stride + offset * self.window_dilation - self.low
        if self.is_always_inside:
            return Bit(True), coordinate
        return undilated(coordinate, self.size, self.base_dilation)


def window_axes(
    op: TensorOp,
    sizes: Index,
    window: Index,
    padding: Index = (),
    base_dilations: str = "base_dilations",
    window_dilations: str = "window_dilations",
) -> list[WindowAxis]:
    """Read the axes from an op's attributes. The last two parameters are the names of two of those.

    `padding` has the low and the high padding of each dimension in turn. By default it is an attribute too.
    """
    strides, base_steps, window_steps = (
        op.sizes(name, [1] * len(sizes)) for name in ("window_strides", base_dilations, window_dilations)
    )
    padding = padding or op.sizes("padding", [0] * 2 * len(sizes))
    return list(map(WindowAxis, sizes, window, strides, padding[::2], padding[1::2], base_steps, window_steps))


def window_source(axes: Sequence[WindowAxis], positions: Index, offsets: Index) -> tuple[Bit, list[Int]]:
    """Apply `WindowAxis.source` to every dimension."""
    by_dimension = list(map(WindowAxis.source, axes, positions, offsets))
    return all_of(is_inside for is_inside, _ in by_dimension), [coordinate for _, coordinate in by_dimension]


def over_window(sizes: Index, initial: Values, step: Callable[[Index, Values], Values]) -> Values:
    """Carry values through every index of a window, in row-major order."""
    count = product(sizes)
    if count.known is not None and count.known <= _MAX_UNROLLED:
        for number in range(count.known):
            initial = step(unflatten(Int(number), sizes), initial)
        return initial

    def inner(first: Int, values: Values) -> Values:
        return over_window(sizes[1:], values, lambda rest, carried: step([first, *rest], carried))

    return inner(Int(0), initial) if sizes[0].is_exactly(1) else for_loop(0, sizes[0], 1, initial, inner)
