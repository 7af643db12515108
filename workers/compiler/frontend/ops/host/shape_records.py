"""Emits host code that works on shape records, for shapes whose rank is known only at run time.

A record is an array of 64-bit words: the rank, followed by the sizes.
"""

from collections.abc import Sequence

from workers.compiler.frontend.graph.flow import Values, for_loop
from workers.compiler.frontend.graph.host_calls import HostCalls
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.host_interface import MAX_RANK
from workers.compiler.ir.integers import Bit, Int, Integral


def rank_in(record: Value) -> Int:
    return _load(record, 0)


def size_in(record: Value, dimension: Int) -> Int:
    """Load the size of a dimension, or give 1 if the shape has no such dimension."""
    exists = dimension.is_within(rank_in(record))
    # A select cannot guard the load, so a missing dimension loads word 0, which every record has.
    return exists.select(_load(record, exists.select(dimension + 1, 0)), 1)


def are_equal(host: HostCalls, left: Value, right: Value) -> Bit:
    """Compare two shapes. The ranks are compared too, since `shapes_match` lets a scalar match any shape."""
    return rank_in(left).equals(rank_in(right)) & Bit(front.compare("ne", host.pure("shapes_match", left, right), 0))


def merged(host: HostCalls, records: Sequence[Value], broadcast: Value) -> list[Value]:
    """Return new records with the shortest shapes that broadcast against each other as these do.

    Adjacent dimensions merge where the same shapes are broadcast in both, and leading sizes of 1 are dropped. So
    `[2, 3, 1, 5]` and `[4, 5]` become `[6, 1, 5]` and `[4, 5]`. `broadcast` is the record of their broadcast.
    """
    results = [front.stack_words(1 + MAX_RANK) for _ in records]
    for result in results:
        _store(result, 0, 0)
    rank = rank_in(broadcast)

    # The loop carries the previous dimension's pattern, which has a bit for each shape whose size is not 1.
    def extend(dimension: Int, carried: Values) -> Values:
        # The shapes line up at their last dimensions.
        sizes = [size_in(record, dimension + rank_in(record) - rank) for record in records]
        previous = Int(carried[0])
        pattern = sum((size.equals(1).select(0, 1 << number) for number, size in enumerate(sizes)), Int(0))
        # A dimension in which every size is 1 merges into the one before it.
        pattern = pattern.equals(0).select(previous, pattern)
        for result, size in zip(results, sizes, strict=True):
            length = rank_in(result)
            grows = ~pattern.equals(previous) & ((length > 0) | ~size.equals(1))
            length = grows.select(length + 1, length)
            merged_size = host.pure("multiply", grows.select(1, _load(result, length)).value, size.value)
            # While the result has no dimension, this store lands on the rank, which the next one overwrites.
            _store(result, length, Int(front.resize(merged_size, "index")))
            _store(result, 0, length)
        return [pattern.value]

    for_loop(0, rank, 1, [Int(0).value], extend)
    return results


def _address(record: Value, word: Integral) -> Value:
    number = Int.of(word)
    return front.offset(record, number.typed("i64") if number.known is None else number.known)


def _load(record: Value, word: Integral) -> Int:
    return Int(front.resize(front.value("llvm.load", [_address(record, word)], "i64"), "index"))


def _store(record: Value, word: Integral, number: Integral) -> None:
    front.op("llvm.store", [front.resize(Int.of(number).value, "i64"), _address(record, word)])
