"""`rng_bit_generator`, with XLA's bits: Threefry-2x32-20 and Philox-4x32-10 (Salmon and others, 2011)."""

from collections.abc import Callable, Sequence

from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.op import Lowering, TensorOp
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int, flatten, product

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def _do(name: str, left: Value, right: Value | int) -> Value:
    return front.value(f"arith.{name}", [left, front.constant(right, left.type) if isinstance(right, int) else right])


def _halves(word: Value) -> list[Value]:
    return [front.resize(word, "i32"), front.resize(_do("shrui", word, 32), "i32")]


def _whole(low: Value, high: Value) -> Value:
    return _do("ori", front.resize(low, "i64"), _do("shli", front.resize(high, "i64"), 32))


def _threefry(key: Value, counter: Value) -> Values:
    keys = [*_halves(key)]
    keys.append(_do("xori", _do("xori", *keys), _PARITY))
    x, y = map(_do, ["addi"] * 2, _halves(counter), keys)
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            x = _do("addi", x, y)
            y = _do("xori", x, _do("ori", _do("shli", y, bits), _do("shrui", y, 32 - bits)))
        x, y = _do("addi", x, keys[(group + 1) % 3]), _do("addi", _do("addi", y, keys[(group + 2) % 3]), group + 1)
    return [x, y]


def _philox(key: Value, low: Value, high: Value) -> Values:
    keys, words = _halves(key), [*_halves(low), *_halves(high)]
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _halves(_do("muli", front.resize(word, "i64"), factor))
            for word, factor in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        words = [
            _do("xori", _do("xori", high1, words[1]), keys[0]),
            low1,
            _do("xori", _do("xori", high0, words[3]), keys[1]),
            low0,
        ]
        keys = list(map(_do, ["addi"] * 2, keys, _KEY_STEPS))
    return words


def _advanced(low: Value, high: Value, steps: Int) -> list[Value]:
    """A counter of 128 bits."""
    total = _do("addi", low, front.resize(steps.value, "i64"))
    return [total, _do("addi", high, front.resize(front.compare("ult", total, low), "i64"))]


def _pick(words: Values, number: Int) -> Value:
    return words[0] if len(words) == 1 else number.equals(len(words) - 1).pick(words[-1], _pick(words[:-1], number))


def _in_pairs(sizes: Index) -> tuple[Int, Callable[[Index], tuple[Int, Int]]]:
    """Threefry's two words are neighbours along the first dimension that is even, or else along the longest."""
    if not sizes:
        return Int(1), lambda _: (Int(0), Int(0))
    chosen, longest = Int(0), sizes[0]
    for at, size in enumerate(sizes):
        chosen, longest = (size > longest).select(at, chosen), longest.at_least(size)
    for at, size in reversed(list(enumerate(sizes))):
        chosen = (size % 2).equals(0).select(at, chosen)
    widths = [chosen.equals(at).select(2, 1) for at in range(len(sizes))]
    halved = list(map(Int.divided_up, sizes, widths))

    def locate(index: Index) -> tuple[Int, Int]:
        return flatten(list(map(Int.__floordiv__, index, widths)), halved), sum(map(Int.__mod__, index, widths), Int(0))

    return product(halved), locate


def _rng_bit_generator(op: TensorOp) -> Sequence[Node]:
    t, state, element = op.t, op.t.store(op.operands[0]), ELEMENTS[op.results[1].element]
    lengths, is_threefry = [size.size for size in t.sizes(state)], op.case("rng_algorithm") == "THREE_FRY"
    if state.element != "i64" or lengths not in ([[2]] if is_threefry else [[2], [3]]) or element.kind not in "iu":
        raise op.error(
            "has a state or a result that is not supported", "Give a state of 2 or 3 ui64, and ask for integers."
        )
    declared = op.results[1].sizes
    if not op.operands[1:] and (declared is None or None in declared):
        raise op.error("does not say how many numbers to make", "Give its result a static shape.")
    sizes, is_wide = (
        t.integers(op.operands[1]) if op.operands[1:] else list(map(Int, declared or ())),
        element.bits == 64,
    )
    t.check("the shape %s has a negative size", [size >= 0 for size in sizes], sizes)
    if is_threefry and not is_wide:
        steps, locate = _in_pairs(sizes)
    else:
        per_step = (2 if is_threefry else 4) // (2 if is_wide else 1)
        steps = product(sizes).divided_up(per_step)

        def locate(index: Index) -> tuple[Int, Int]:
            position = flatten(index, sizes)
            return position // per_step, position % per_step

    def counter(step: Int) -> list[Value]:
        return _advanced(t.read(state, [Int(1)]), t.read(state, [Int(2 % lengths[0])]), step)

    def bits(index: Index) -> Values:
        (step, number), key = locate(index), t.read(state, [Int(0)])
        words = _threefry(key, counter(step)[0]) if is_threefry else _philox(key, *counter(step))
        return [
            front.resize(
                _pick(list(map(_whole, words[::2], words[1::2])) if is_wide else words, number), element.signless
            )
        ]

    def next_state(index: Index) -> Values:
        return [_pick([t.read(state, [Int(0)]), *counter(steps)], index[0])]

    return [*t.compute(["i64"], t.sizes(state), next_state), *t.compute([element.signless], sizes, bits)]


LOWERINGS: dict[str, Lowering] = {
    "dynamic_rng_bit_generator": _rng_bit_generator,
    "rng_bit_generator": _rng_bit_generator,
}
