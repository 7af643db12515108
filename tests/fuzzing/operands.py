"""Operands of a wanted shape and type. Most are made from earlier values, so that values have several users."""

from tests.fuzzing.program import BOOLEANS, FLOATS, INTEGERS, Value, listed
from tests.fuzzing.ranges import Range


def recent(b):
    return b.values[-1] if b.chance(0.75) else b.choice(*b.values[-6:])


def of_type(b, x, dtypes):
    return x if x.dtype in dtypes else b.convert(x, b.dtype(dtypes))


def like(b, x, dtype=None):
    """A value with the shape of `x`, and its type unless another is given."""
    dtype = dtype or x.dtype
    typed = Value("", x.shape, dtype)
    others = [each for each in b.values if each != x and _embedding(each.shape, x.shape) is not None]
    if others and b.chance(0.55):
        return conformed(b, b.convert(b.choice(*others[-4:]), dtype), x)
    kind = b.choice("input", "input", "broadcast", "broadcast", "constant", "table", "iota")
    if kind == "constant":
        return b.emit(f"lax.full({x}.shape, {b.literal(dtype)})", Range(3), like=typed)
    if kind == "table" and x.rank and isinstance(size := x.shape[-1], int):
        # The elements of this constant differ, so the compiler folds them one by one or embeds them as data.
        source = f"jnp.asarray((np.arange({size}) * {b.choice(1, 3, 5)} % 7).astype({dtype!r}))"
        source = f"lax.broadcast_in_dim({source}, {x}.shape, [{x.rank - 1}])"
        return b.emit(source, Range(6), like=typed)
    if kind == "iota" and x.rank:
        source = f"lax.broadcasted_iota('int32', {x}.shape, {b.axis(x)})"
        return b.convert(b.emit(source, like=Value("", x.shape, "int32")), dtype)
    if kind == "broadcast":
        return conformed(b, b.input([b.choice(size, size, 1) for size in b.some(x.shape)], dtype), x)
    return b.input(x.shape, dtype)


def shaped(b, shape, dtype):
    """An earlier value that has these sizes in some order, or else a new input."""
    others = [each for each in b.values if sorted(map(str, each.shape)) == sorted(map(str, shape))]
    if not others or b.chance(0.3):
        return b.input(shape, dtype)
    x = b.convert(b.choice(*others), dtype)
    if x.shape == tuple(shape):
        return x
    free, order = b.shuffled(range(x.rank)), []
    for size in shape:
        order.append(next(axis for axis in free if x.shape[axis] == size and axis not in order))
    return b.emit(f"lax.transpose({x}, {order})", x.range, like=Value("", shape, dtype))


def scalar(b, dtype):
    """An element or a reduction of an earlier value, or a new input."""
    x = b.choice(*b.values)
    if b.chance(0.4) or not b.least(*x.shape):
        return b.input((), dtype)
    if x.rank:
        source = b.choice(f"{x}.max()", f"{x}[{listed(b.choice(0, -1) for _ in x.shape)}]")
        x = b.emit(source, x.range, like=Value("", (), x.dtype))
    return b.convert(x, dtype)


def predicate(b, x):
    x = like(b, x) if b.chance(0.5) else x
    if x.dtype in BOOLEANS:
        return x
    source = f"lax.{b.choice('lt', 'gt', 'le', 'ge', 'ne')}({x}, {b.literal(x.dtype)})"
    return b.emit(source, like=Value("", x.shape, "bool"))


def indices(b, shape, extent, dtype):
    """Indices into a dimension of this size, of which some are out of range."""
    if b.chance(0.6):
        return b.input(shape, dtype, index_into=extent)
    x = shaped(b, shape, dtype) if shape else scalar(b, dtype)
    return b.emit(f"lax.rem({x}, {b.literal(dtype, min(b.most(extent) + 2, 127))})", like=x)


def index_type(b):
    return b.dtype(INTEGERS)


def conformed(b, x, target):
    """Give `x` the shape of `target`, by reducing the dimensions that do not match and broadcasting the rest."""
    if x.shape == target.shape:
        return x
    if _embedding(x.shape, target.shape) is None:
        kept = []
        for axis in range(x.rank):
            if _embedding([x.shape[each] for each in (*kept, axis)], target.shape) is not None:
                kept.append(axis)
        axes = tuple(axis for axis in range(x.rank) if axis not in kept)
        if x.dtype in INTEGERS:
            source = f"lax.reduce_sum({x}, {axes})"
        else:
            source = f"{x}.max({axes}, initial={0 if x.dtype in FLOATS else False})"
        return conformed(b, b.emit(source, x.range, like=Value("", [x.shape[each] for each in kept], x.dtype)), target)
    source = f"lax.broadcast_in_dim({x}, {target}.shape, {_embedding(x.shape, target.shape)})"
    return b.emit(source, x.range, like=Value("", target.shape, x.dtype))


def _embedding(shape, into):
    """The dimensions of `into` that a tensor of this shape can be broadcast along, or None."""
    axes = []
    for size in shape:
        found = [axis for axis in range(axes[-1] + 1 if axes else 0, len(into)) if size in (1, into[axis])]
        if not found:
            return None
        axes.append(found[0])
    return tuple(axes)
