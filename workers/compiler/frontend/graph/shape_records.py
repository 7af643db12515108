"""Host code for shapes whose rank is known only at run time. A record is the rank, followed by the sizes."""

from collections.abc import Sequence

from workers.compiler.frontend.graph import flow
from workers.compiler.frontend.graph.host_calls import HostCalls
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.host_interface import MAX_RANK
from workers.compiler.ir.integers import Bit, Int, Integral


def rank_in(record: Value) -> Int:
    return _load(record, 0)


def size_in(record: Value, dimension: Int) -> Int:
    """1 where there is no such dimension."""
    exists = dimension.is_within(rank_in(record))
    return exists.select(_load(record, exists.select(dimension + 1, 0)), 1)


def are_equal(host: HostCalls, left: Value, right: Value) -> Bit:
    return rank_in(left).equals(rank_in(right)) & Bit(front.compare("ne", host.pure("shapes_match", left, right), 0))


def merged(host: HostCalls, records: Sequence[Value], whole: Value) -> list[Value]:
    """The shortest shapes that broadcast against each other as these do. `whole` is their broadcast.

    Neighbouring dimensions merge where the same operands move along them, and leading ones are dropped.
    """
    results = [front.stack_words(1 + MAX_RANK) for _ in records]
    for result in results:
        _store(result, 0, 0)
    rank = rank_in(whole)

    def extend(dimension: Int, carried: flow.Values) -> flow.Values:
        sizes = [size_in(record, dimension + rank_in(record) - rank) for record in records]
        previous = Int(carried[0])
        moving = sum((size.equals(1).select(0, 1 << number) for number, size in enumerate(sizes)), Int(0))
        moving = moving.equals(0).select(previous, moving)
        for result, size in zip(results, sizes, strict=True):
            length = rank_in(result)
            grows = ~moving.equals(previous) & ((length > 0) | ~size.equals(1))
            length = grows.select(length + 1, length)
            product = host.pure("multiply", grows.select(1, _load(result, length)).value, size.value)
            # With no dimension yet this lands on the rank, which is written after it.
            _store(result, length, Int(front.resize(product, "index")))
            _store(result, 0, length)
        return [moving.value]

    flow.fold(0, rank, 1, [Int(0).value], extend)
    return results


def _address(record: Value, word: Integral) -> Value:
    at = Int.of(word)
    return front.offset(record, at.size if at.is_known else front.resize(at.value, "i64"))


def _load(record: Value, word: Integral) -> Int:
    return Int(front.resize(front.value("llvm.load", [_address(record, word)], "i64"), "index"))


def _store(record: Value, word: Integral, number: Integral) -> None:
    front.op("llvm.store", [front.resize(Int.of(number).value, "i64"), _address(record, word)])
