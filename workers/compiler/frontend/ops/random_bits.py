"""Lowers `rng_bit_generator`, bit for bit as XLA does, with Threefry-2x32-20 and Philox-4x32-10.

Both are counter-based (Salmon and others, 2011): a block of random words is a pure function of a key and a counter.
The op's state is the key, followed by the counter.
"""

import operator
from collections.abc import Callable
from typing import TypeAlias

from workers.compiler.frontend.graph.flow import Values
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.op import TensorOp, static_sizes
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Index, Int, flatten, product

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS, _PHILOX_KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
# Maps an element's index to the number of its block, and to the number of its word within that block.
_Locate: TypeAlias = Callable[[Index], tuple[Int, Int]]


def rng_bit_generator(op: TensorOp) -> list[Node]:
    """Emit two maps. In one, each element computes its block and keeps one word. The other advances the counter."""
    graph, element = op.graph, ELEMENTS[op.results[1].element]
    state, is_threefry = graph.materialize(op.operands[0]), op.enum("rng_algorithm") == "THREE_FRY"
    state_sizes = [size.known for size in graph.sizes(state)]
    allowed_sizes = [[2]] if is_threefry else [[2], [3]]
    if state.element != "i64" or state_sizes not in allowed_sizes or element.kind not in "iu":
        hint = "Give a state of 2 or 3 ui64, and ask for integers."
        raise op.error("has a state or a result that is not supported", hint)
    sizes = graph.host_integers(op.operands[1]) if op.operands[1:] else static_sizes(op.results[1])
    if sizes is None:
        raise op.error("does not say how many numbers to make", "Give its result a static shape.")
    graph.check_not_negative(sizes)
    is_64_bit = element.bits == 64
    # A block has two 32-bit words with Threefry, and four with Philox. A 64-bit element takes two, and any other one.
    if is_threefry and not is_64_bit:
        block_count, locate = _paired_layout(sizes)
    else:
        words_per_block, words_per_element = 2 if is_threefry else 4, 2 if is_64_bit else 1
        block_count, locate = _row_major_layout(sizes, words_per_block // words_per_element)

    def counter(block: Int) -> list[Value]:
        # As in XLA, a state of two words uses its key as the counter's high word.
        low, high = (graph.read(state, [Int(word)]) for word in (1, 2 if state_sizes == [3] else 0))
        return _add_128(low, high, block)

    def bits(index: Index) -> Values:
        (block, word), key = locate(index), graph.read(state, [Int(0)])
        words = _threefry(key, counter(block)[0]) if is_threefry else _philox(key, *counter(block))
        if is_64_bit:
            words = list(map(_joined, words[::2], words[1::2]))
        return [front.resize(_select(words, word), element.signless)]

    def next_state(index: Index) -> Values:
        """Keep the key, and move the counter past the blocks that were used."""
        return [_select([graph.read(state, [Int(0)]), *counter(block_count)], index[0])]

    return [*graph.compute(["i64"], graph.sizes(state), next_state), *graph.compute([element.signless], sizes, bits)]


def _row_major_layout(sizes: Index, per_block: int) -> tuple[Int, _Locate]:
    """Return the number of blocks and the place of each element, where consecutive elements share a block."""

    def locate(index: Index) -> tuple[Int, Int]:
        position = flatten(index, sizes)
        return position // per_block, position % per_block

    return product(sizes).divided_up(per_block), locate


def _paired_layout(sizes: Index) -> tuple[Int, _Locate]:
    """Like `_row_major_layout`, for Threefry's pairs of 32-bit words.

    XLA makes the two words adjacent along the first dimension of even size or, if there is none, along the longest.
    """
    if not sizes:
        return Int(1), lambda _: (Int(0), Int(0))
    paired_dim, longest = Int(0), sizes[0]
    for dim, size in enumerate(sizes):
        paired_dim, longest = (size > longest).select(dim, paired_dim), longest.at_least(size)
    # An even size overrides that choice. The walk goes backwards, so that the first one wins.
    for dim, size in reversed(list(enumerate(sizes))):
        paired_dim = (size % 2).equals(0).select(dim, paired_dim)
    widths = [paired_dim.equals(dim).select(2, 1) for dim in range(len(sizes))]
    halved = list(map(Int.divided_up, sizes, widths))

    def locate(index: Index) -> tuple[Int, Int]:
        block = flatten(list(map(operator.floordiv, index, widths)), halved)
        return block, sum(map(operator.mod, index, widths), Int(0))

    return product(halved), locate


def _threefry(key: Value, counter: Value) -> Values:
    keys = _halves(key)
    keys.append(_arith("xori", _arith("xori", *keys), _THREEFRY_PARITY))
    x, y = map(_arith, ["addi"] * 2, _halves(counter), keys)
    for group in range(5):
        for bits in _THREEFRY_ROTATIONS[group % 2]:
            x = _arith("addi", x, y)
            y = _arith("xori", x, _arith("ori", _arith("shli", y, bits), _arith("shrui", y, 32 - bits)))
        x = _arith("addi", x, keys[(group + 1) % 3])
        y = _arith("addi", _arith("addi", y, keys[(group + 2) % 3]), group + 1)
    return [x, y]


def _philox(key: Value, low: Value, high: Value) -> Values:
    keys, words = _halves(key), [*_halves(low), *_halves(high)]
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _halves(_arith("muli", front.resize(word, "i64"), factor))
            for word, factor in zip(words[::2], _PHILOX_MULTIPLIERS, strict=True)
        )
        words = [
            _arith("xori", _arith("xori", high1, words[1]), keys[0]),
            low1,
            _arith("xori", _arith("xori", high0, words[3]), keys[1]),
            low0,
        ]
        keys = list(map(_arith, ["addi"] * 2, keys, _PHILOX_KEY_STEPS))
    return words


def _arith(name: str, left: Value, right: Value | int) -> Value:
    return front.value(f"arith.{name}", [left, front.constant(right, left.type) if isinstance(right, int) else right])


def _halves(word: Value) -> list[Value]:
    """Split an i64 into its low and its high i32."""
    return [front.resize(word, "i32"), front.resize(_arith("shrui", word, 32), "i32")]


def _joined(low: Value, high: Value) -> Value:
    return _arith("ori", front.resize(low, "i64"), _arith("shli", front.resize(high, "i64"), 32))


def _add_128(low: Value, high: Value, addend: Int) -> list[Value]:
    """Add to a number that is held in two i64, and return the sum's low and high word."""
    total = _arith("addi", low, front.resize(addend.value, "i64"))
    return [total, _arith("addi", high, front.resize(front.compare("ult", total, low), "i64"))]


def _select(words: Values, number: Int) -> Value:
    """Return `words[number]`, as a chain of selects."""
    return words[0] if len(words) == 1 else number.equals(len(words) - 1).pick(words[-1], _select(words[:-1], number))
