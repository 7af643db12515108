"""Ops that move elements without changing them."""

from tests.fuzzing.builder import MOST_RANK, require
from tests.fuzzing.operands import index_type, indices, like, scalar, shaped
from tests.fuzzing.ops.table import op
from tests.fuzzing.program import listed
from tests.fuzzing.ranges import Range


def window(b, x):
    """The sizes of a window that fits in `x`, and their source. Some are whole dimensions."""
    sizes = [
        size if b.chance(0.4) or not b.least(size) else b.random.randint(1, min(b.least(size), 9)) for size in x.shape
    ]
    sources = [f"{x}.shape[{axis}]" if size == x.shape[axis] else size for axis, size in enumerate(sizes)]
    return sizes, sources


@op(4)
def broadcast(b, x):
    require(x.rank < MOST_RANK)
    sizes = [b.small_size() if size == 1 else f"{x}.shape[{axis}]" for axis, size in enumerate(x.shape)]
    y = b.choice(*b.values)
    new = b.random.randint(0, x.rank)
    sizes.insert(new, f"{y}.shape[{b.axis(y)}]" if y.rank and b.chance(0.5) else b.small_size())
    axes = [axis for axis in range(x.rank + 1) if axis != new]
    b.emit(f"lax.broadcast_in_dim({x}, [{listed(sizes)}], {axes})", x.range)


@op(6)
def transpose(b, x):
    order = b.shuffled(range(x.rank))
    require(order != sorted(order))
    b.emit(f"lax.transpose({x}, {order})", x.range)


@op(4)
def reshape(b, x):
    """Merge two dimensions, and perhaps split them again in another way."""
    sizes = [f"{x}.shape[{axis}]" for axis in range(x.rank)]
    axis = b.random.randint(0, x.rank)
    pair = sizes[axis : axis + 2]
    merged = " * ".join(pair) or "1"
    static = [size for size in x.shape[axis : axis + 2] if isinstance(size, int)]
    factor = b.choice(*(each for each in (1, 2, 3, 4, 5, 8) if b.most(*static) % each == 0))
    sizes[axis : axis + 2] = b.choice([merged], [merged], pair[::-1], b.shuffled([factor, f"{merged} // {factor}"]))
    require(len(sizes) <= MOST_RANK)
    b.emit(f"lax.reshape({x}, [{listed(sizes)}])", x.range)


@op(5)
def strided_slice(b, x):
    require(x.rank)
    starts, limits = [], []
    for axis, size in enumerate(x.shape):
        spare = b.least(size) - (not b.has_empty_sizes)
        starts.append(b.random.randint(0, max(min(spare, 5), 0)) * b.chance(0.5))
        cut = b.random.randint(0, max(min(spare - starts[-1], 5), 0)) * b.chance(0.5)
        if isinstance(size, str):
            # JAX must be able to prove that the slice is in range, whatever the size.
            starts[-1], cut = f"jax.core.min_dim({starts[-1]}, {x}.shape[{axis}])", 0
        limits.append(f"{x}.shape[{axis}]" + f" - {cut}" * bool(cut))
    strides = [b.choice(1, 1, 1, 2, 3) for _ in x.shape]
    b.emit(f"lax.slice({x}, [{listed(starts)}], [{listed(limits)}], {strides})", x.range)


@op(2)
def reverse(b, x):
    b.emit(f"lax.rev({x}, {sorted({b.axis(x), *b.some(range(x.rank), 0.3)})})", x.range, like=x)


@op(1)
def roll(b, x):
    axis = b.axis(x)
    require(b.least(x.shape[axis]))
    shift = b.choice(1, -2, 5) if b.chance(0.6) else indices(b, (), x.shape[axis], "int32")
    b.emit(f"jnp.roll({x}, {shift}, {axis})", x.range)


@op(3)
def pad(b, x):
    require(x.rank)
    widths = []
    for size in x.shape:
        least = -1 if isinstance(size, int) and size >= 2 else 0
        low, high = (b.random.randint(least, 3) for _ in range(2))
        widths.append((low, high, b.choice(0, 0, 1, 2)) if b.chance(0.7) else (0, 0, 0))
    if b.chance(0.5):
        b.emit(f"lax.pad({x}, {b.literal(x.dtype)}, {widths})", x.range | Range(3))
    else:
        fill = scalar(b, x.dtype)
        b.emit(f"lax.pad({x}, {fill}, {widths})", x.range | fill.range)


@op(3)
def concatenate(b, x):
    axis, parts, within = b.axis(x), [x], x.range
    for _ in range(b.choice(1, 1, 2)):
        shape = (*x.shape[:axis], b.input_size(), *x.shape[axis + 1 :])
        parts.append(like(b, x) if b.chance(0.5) else shaped(b, shape, x.dtype))
        within |= parts[-1].range
    b.emit(f"lax.concatenate([{listed(b.shuffled(parts))}], {axis})", within)


def _starts(b, x):
    """Draw start indices, with JAX's wrapping of negative ones off, so that the op itself has to clamp them."""
    require(x.rank)
    dtype = index_type(b)
    starts = [indices(b, (), size, dtype) if b.chance(0.6) else b.literal(dtype) for size in x.shape]
    return f"[{listed(starts)}]", "allow_negative_indices=False"


@op(2)
def dynamic_slice(b, x):
    starts, unwrapped = _starts(b, x)
    b.emit(f"lax.dynamic_slice({x}, {starts}, [{listed(window(b, x)[1])}], {unwrapped})", x.range)


@op(2)
def dynamic_update_slice(b, x):
    update = shaped(b, window(b, x)[0], x.dtype)
    b.emit(f"lax.dynamic_update_slice({x}, {update}, {listed(_starts(b, x))})", x.range | update.range)
