"""The parts of an attention kernel's body, which a schedule emits separately. `ir/attention_marks.py` shows the IR."""

from dataclasses import dataclass

from workers.compiler.ir.attention_marks import LOOPS, PRODUCT, SHIFTED, WEIGHTED, AttentionForm
from workers.compiler.ir.core import Value, captured_by, defining_op, ops_in
from workers.compiler.kernels.body import Body, Subgraph


@dataclass(frozen=True)
class AttentionParts:
    """A schedule binds each `Value` here, and has the vectorizer emit each `Subgraph`."""

    form: AttentionForm
    # This gives the numbers of keys and of features, which `key` and `feature` count up to, and of all parts' keys.
    lengths: Subgraph
    key: Value
    feature: Value
    # The prologues: Q at a row and a feature, K at a key and a feature, and V at a key and a column.
    q: Subgraph
    k: Subgraph
    v: Subgraph
    # The score at a row and a key is a function of their product.
    product: Value
    score: Subgraph
    # The power and the weight are functions of the shifted score alone.
    shifted: Value
    power: Subgraph
    weight: Subgraph
    # The epilogue reads the sum of the weighted values, the sum of the powers, and perhaps their shift.
    total: Value
    sum_of_powers: Value
    maximum: Value

    @property
    def static_keys(self) -> int | None:
        return _static(self.lengths.values[0])

    @property
    def static_features(self) -> int | None:
        return _static(self.lengths.values[1])

    def dependents_of(self, value: Value) -> set[Value]:
        """Return a value of the body, and all that are computed from it."""
        found = {value}
        for op in ops_in(self.score.blocks[0]):
            if not found.isdisjoint([*op.operands, *(captured_by(op) if len(op.regions) else ())]):
                found.update(op.results)
        return found

    @staticmethod
    def of(body: Body) -> "AttentionParts":
        ops = {op.name: op for op in ops_in(body.block)}
        loops, product, shifted, weighted = (ops[name] for name in (LOOPS, PRODUCT, SHIFTED, WEIGHTED))

        def part(*values: Value) -> Subgraph:
            return Subgraph(values, [body.block])

        return AttentionParts(
            form=AttentionForm.parse(loops.attributes["form"].value),
            lengths=part(*loops.operands),
            key=loops.results[0],
            feature=loops.results[1],
            q=part(product.operands[0]),
            k=part(product.operands[1]),
            v=part(weighted.operands[2]),
            product=product.results[0],
            score=part(shifted.operands[0]),
            shifted=shifted.results[0],
            power=part(weighted.operands[0]),
            weight=part(weighted.operands[1]),
            total=weighted.results[0],
            sum_of_powers=weighted.results[1],
            maximum=weighted.results[2],
        )


def _static(length: Value) -> int | None:
    op = defining_op(length)
    return int(op.attributes["value"].value) if op is not None and op.name == "arith.constant" else None
