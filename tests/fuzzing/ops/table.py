"""The list of ops, and the draw of one."""

from tests.fuzzing.operands import recent

WEIGHTS = {}


def op(weight):
    """Register an op, which is drawn in proportion to its weight."""

    def register(function):
        WEIGHTS[function] = weight
        return function

    return register


def append_op(b, x=None, among=None):
    """Draw ops until one applies to `x`, or to a recent value. Gives the op."""
    # The order of registration depends on the order of imports, which must not change a seed's program.
    ops = sorted(WEIGHTS, key=lambda each: each.__name__)
    for attempt in range(1000):
        # The caller's own choice of ops or of an operand may have nothing that applies.
        candidates = among if among and attempt < 10 else ops
        (drawn,) = b.random.choices(candidates, [WEIGHTS[each] for each in candidates])
        with b.attempt():
            drawn(b, x or recent(b))
            return drawn
    raise AssertionError("no op applies")
