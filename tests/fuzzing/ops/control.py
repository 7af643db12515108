"""Loops and branches, whose bodies are random programs too and may read the values around them."""

from tests.fuzzing.builder import require
from tests.fuzzing.operands import conformed, indices, recent, scalar
from tests.fuzzing.ops.elementwise import combine
from tests.fuzzing.ops.table import append_op, op
from tests.fuzzing.program import function_source, listed
from tests.fuzzing.ranges import Range

# A carried float is narrowed to this on each iteration, so that its range holds for any number of them.
_CARRIED = Range(32)


def _carried(b, x):
    """The initial values of a loop's state, or the operands of a branch."""
    require(b.depth < 2 and b.most(*x.shape) <= 20_000 and (not b.depth or b.chance(0.3)))
    return [b.narrow(each, _CARRIED.bound) for each in [x, *b.some([b.choice(*b.values)], 0.4)]]


def _declared(b, values):
    return [b.declare(each.shape, each.dtype, _CARRIED) for each in values]


def _next_state(b, state):
    """Append a body's statements, and give values with the types of `state`."""
    append_op(b, state[0])
    if b.chance(0.4):
        append_op(b)
    first = b.convert(conformed(b, b.values[-1], state[0]), state[0].dtype)
    updated = [combine(b, first, state[0]) if b.chance(0.5) else first]
    for each in state[1:]:
        # A value may also pass through unchanged, or take another's place, which tests the reuse of buffers.
        source = b.choice(each, state[0], recent(b))
        updated.append(b.convert(conformed(b, source, each), each.dtype))
    return [b.narrow(each, _CARRIED.bound) for each in updated]


@op(3)
def loop(b, x):
    """Append a loop whose trip count is a constant, a size or data, and may be 0. Some also test their state."""
    initial = _carried(b, x)
    trips = b.choice(0, 1, 2, 3, 5) if b.chance(0.5) else indices(b, (), 2, "int32")
    limit = f"jnp.minimum({trips}, 5)" if not isinstance(trips, int) else trips
    if x.rank and b.chance(0.2):
        limit = f"{x}.shape[{b.axis(x)}] % 4"
    counter, state = b.declare((), "int32"), _declared(b, initial)
    with b.body([counter, *state]):
        updated = _next_state(b, state)
        body = function_source(f"body_{counter}", [counter, *state], b.statements, f"{counter} + 1, {listed(updated)}")
    test = f"p[0] < {limit}"
    if b.chance(0.3):
        test = f"({test}) & (p[1] != {b.literal(x.dtype)}).any()"
    source = f"lax.while_loop(lambda p: {test}, lambda p: body_{counter}(*p), (np.int32(0), {listed(initial)}))"
    b.emit_with_bodies([body], source, [b.declare((), "int32"), *_declared(b, initial)])


@op(2)
def scan(b, x):
    require(x.rank and b.most(x.shape[0]) <= 17)
    # JAX cannot lower a scan whose symbolic length may be 0.
    require(x.shape[0] == 0 or b.least(x.shape[0]))
    _carried(b, x)
    initial = b.narrow(b.input(x.shape[1:], x.dtype), _CARRIED.bound)
    (state,), row = _declared(b, [initial]), b.declare(x.shape[1:], x.dtype, x.range)
    with b.body([state, row]):
        mixed = combine(b, state, row)
        (updated,) = _next_state(b, [mixed])
        stacked = b.choice(state, mixed, b.values[-1], recent(b))
        body = function_source(f"body_{row}", [state, row], b.statements, f"{updated}, {stacked}")
    source = f"lax.scan(body_{row}, {initial}, {x}, reverse={b.chance(0.3)})"
    results = [*_declared(b, [initial]), b.declare((x.shape[0], *stacked.shape), stacked.dtype, stacked.range)]
    b.emit_with_bodies([body], source, results)


@op(2)
def branch(b, x):
    operands, count = _carried(b, x), b.choice(2, 2, 3)
    selector = scalar(b, "bool") if count == 2 else indices(b, (), count, "int32")
    names, definitions = [], []
    for _ in range(count):
        parameters = _declared(b, operands)
        with b.body(parameters):
            results = _next_state(b, parameters) if b.chance(0.7) else parameters
            names.append(f"branch_{parameters[0]}")
            definitions.append(function_source(names[-1], parameters, b.statements, f"[{listed(results)}]"))
    call = f"lax.cond({selector}, {listed(names)}" if count == 2 else f"lax.switch({selector}, [{listed(names)}]"
    b.emit_with_bodies(definitions, f"{call}, {listed(operands)})", _declared(b, operands))
