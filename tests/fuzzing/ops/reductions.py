"""Reductions, running totals, windows and sorts."""

from tests.fuzzing.builder import require
from tests.fuzzing.operands import conformed, like, of_type, shaped
from tests.fuzzing.ops.elementwise import combine, tolerance
from tests.fuzzing.ops.table import op
from tests.fuzzing.program import BOOLEANS, FLOATS, INTEGERS, NUMBERS, Value, listed
from tests.fuzzing.ranges import Range

# A sort takes n log² n work, which is slow on the simulator.
_MOST_SORTED = 6000


def _reduce(b, x, axes):
    terms = [x.shape[axis] for axis in axes]
    if x.dtype in BOOLEANS:
        name = b.choice("and", "or", "xor")
    else:
        name = b.choice(
            "sum", "sum", "sum", "max", "min", *[b.choice("prod", "and", "or", "xor")] * (x.dtype in INTEGERS)
        )
    within = x.range
    if name == "sum":
        (x,), within = b.exact([b.summable(x, b.most(*terms))], lambda each: each.summed(b.most(*terms)))
    source = f"lax.reduce_{name}({x}, {axes})"
    if name in ("max", "min") and not b.least(*terms):
        source = f"{x}.{name}({axes}, initial=1)"
        within |= Range()
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return b.emit(source, within, like=Value("", shape, x.dtype))


@op(10)
def reduce(b, x):
    _reduce(b, x, tuple(sorted({b.axis(x), *b.some(range(x.rank), 0.25)})))


@op(3)
def normalize(b, x):
    """Combine rows with their own reductions, as softmax and layer norm do, but exactly."""
    axis = b.choice(x.rank - 1, x.rank - 1, b.axis(x))
    for _ in range(b.choice(1, 1, 2, 3)):
        reduced = _reduce(b, x, (axis,))
        x = b.convert(x, reduced.dtype)
        source = f"lax.broadcast_in_dim({reduced}, {x}.shape, {[each for each in range(x.rank) if each != axis]})"
        x = combine(b, x, b.emit(source, reduced.range, like=x))


@op(1)
def softmax(b, x):
    """Append a softmax. Its terms are positive, so each side's sum errs by at most half an ULP for each term."""
    axis = b.choice(x.rank - 1, b.axis(x))
    require(not b.depth and b.least(x.shape[axis]) and b.most(x.shape[axis]) <= 2100)
    x = of_type(b, x, ("float32", "float64"))
    x = x if x.range.bound <= 16 else b.narrow(x, 16)
    b.emit(f"jax.nn.softmax({x}, {axis})", tolerance=tolerance(x.dtype, 16 + b.most(x.shape[axis]), None), like=x)


@op(3)
def arg_extreme(b, x):
    axis = b.axis(x)
    require(b.least(x.shape[axis]))
    b.emit(f"lax.{b.choice('argmax', 'argmin')}({x}, {axis}, np.{b.choice('int32', 'int32', 'int64', 'uint32')})")


@op(1)
def variadic_reduce(b, x):
    x = of_type(b, x, INTEGERS)
    y = like(b, x, b.choice("bool", "uint8", "int64"))
    zeros = f"({b.literal(x.dtype, 0)}, {b.literal(y.dtype, 0)})"
    source = f"lax.reduce(({x}, {y}), {zeros}, lambda p, q: (p[0] + q[0], p[1] ^ q[1]), [{b.axis(x)}])"
    b.emit_several(source, [Range(), Range()])


@op(1)
def ordered_reduce(b, x):
    """Append a reduction to the first or last nonzero element, which is associative but does not commute."""
    x = of_type(b, x, INTEGERS)
    kept, other = b.shuffled("pq")
    reducer = f"lambda p, q: lax.select({kept} != 0, {kept}, {other})"
    b.emit(f"lax.reduce({x}, {b.literal(x.dtype, 0)}, {reducer}, [{b.axis(x)}])")


@op(3)
def cumulative(b, x):
    axis = b.axis(x)
    require(b.most(x.shape[axis]) <= 1100 and b.most(*x.shape) <= 20_000 and b.least(x.shape[axis]))
    x, terms = of_type(b, x, NUMBERS), b.most(x.shape[axis])
    name, within = b.choice("sum", "sum", "max", "min", *["prod"] * (x.dtype in INTEGERS)), x.range
    if name == "sum":
        (x,), within = b.exact([b.summable(x, terms)], lambda each: each.summed(terms))
    b.emit(f"lax.cum{name}({x}, {axis}, reverse={b.chance(0.3)})", within)


@op(2)
def reduce_window(b, x):
    require(x.rank and b.most(*x.shape) <= 20_000)
    x = of_type(b, x, NUMBERS)
    sizes, strides = [b.choice(1, 2, 3) for _ in x.shape], [b.choice(1, 1, 2, 3) for _ in x.shape]
    padding = [(b.choice(0, 0, 1, 2), b.choice(0, 0, 1, 2)) for _ in x.shape]
    # JAX gets the result's shape wrong where it dilates a symbolic size.
    dilations = [[b.choice(1, 1, 1, 2) if isinstance(size, int) else 1 for size in x.shape] for _ in range(2)]
    (x,), within = b.exact([x], lambda each: each.summed(b.most(*sizes)))
    name, identity = "add", 0
    # A window that holds only padding gives an infinity.
    if b.chance(0.5) and (x.dtype in INTEGERS or b.has_nans):
        name, identity = "max", "-np.inf" if x.dtype in FLOATS else f"np.iinfo({x.dtype!r}).min"
    arguments = listed([x, b.literal(x.dtype, identity), f"lax.{name}", sizes, strides, padding, *dilations])
    b.emit(f"lax.reduce_window({arguments})", within)


@op(1)
def max_pool_gradient(b, x):
    """JAX lowers this to `select_and_scatter`."""
    require(x.rank and b.least(*x.shape) and b.most(*x.shape) <= 6000)
    x = b.finite(of_type(b, x, FLOATS))
    sizes = [b.random.randint(1, min(b.least(size), 3)) if isinstance(size, int) else 1 for size in x.shape]
    strides = [b.random.randint(1, size + 1) for size in sizes]
    pool = f"lambda p: lax.reduce_window(p, -np.inf, lax.max, {sizes}, {strides}, {b.choice('VALID', 'SAME')!r})"
    pooled = b.emit(f"({pool})({x})", x.range)
    (gradient,), within = b.exact([like(b, pooled)], lambda each: each.summed(b.most(*sizes)))
    b.emit(f"jax.vjp({pool}, {x})[1]({gradient})[0]", within)


@op(3)
def sort(b, x):
    axis = b.axis(x)
    require(b.most(*x.shape) <= _MOST_SORTED)
    if b.chance(0.3):
        b.emit(f"jnp.argsort({x}, {axis}, descending={b.chance(0.5)})")
        return
    operands = [x, *(shaped(b, x.shape, b.dtype()) for _ in range(b.choice(0, 0, 1)))]
    source = f"lax.sort([{listed(operands)}], {axis}, is_stable=True, num_keys={b.random.randint(1, len(operands))})"
    b.emit_several(source, [each.range for each in operands])


@op(1)
def top_k(b, x):
    require(x.rank and b.least(x.shape[-1]) and b.most(*x.shape) <= _MOST_SORTED)
    x = b.finite(of_type(b, x, NUMBERS))
    if x.dtype in FLOATS:
        # This op orders -0 before 0.
        x = b.emit(f"jnp.where({x} == 0, {b.literal(x.dtype, 1)}, {x})", x.range | Range(), like=x)
    b.emit_several(f"lax.top_k({x}, {b.random.randint(1, min(b.least(x.shape[-1]), 9))})", [x.range, Range()])


@op(2)
def join_with_earlier(b, x):
    """Reduce or broadcast any earlier value to meet this one, which ties kernels of different shapes together."""
    combine(b, x, b.convert(conformed(b, b.choice(*b.values), x), x.dtype))
