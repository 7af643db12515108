"""The marks in the body of an attention kernel, whose loops run over its result as any other nest's do.

The body has no loops of its own, since every schedule computes both sums as blocked matmuls. Instead, one mark gives
the counters of those sums, and the others stand for the steps that a schedule supplies:

    %key, %feature = "farm.attention_loops"(%keys, %features, %all_keys) {row_loops = ..., ...}
    %q = ...; %k = ...                                      // The prologues of Q and of K.
    %product = "farm.product"(%q, %k)                       // The sum of q * k over the features.
    %score = ...                                            // Any function of it: a scale, a mask, a bias.
    %shifted = "farm.shifted"(%score)                       // The score less a maximum that is common to its row.
    %power = math.exp %shifted
    %weight = ...; %v = ...                                 // The power, or 0 in place of NaN, and V's prologue.
    %total, %sum, %maximum = "farm.weighted"(%power, %weight, %v)      // The sums of weight * v and of power.
    linalg.yield %total * (1 / %sum)                        // The epilogue.

All of these numbers are f32. The nest's last loop runs along the columns of V. Only a GPU's kernel reads `%maximum`,
which is what the scores were shifted by. Only there may a batch have just a part of the keys, so that `%keys` differs
from `%all_keys`. A schedule may scale `%total` and `%sum` by one factor, which must depend on nothing but `%all_keys`.
"""

import json
from dataclasses import dataclass
from enum import StrEnum, auto

LOOPS, PRODUCT, SHIFTED, WEIGHTED = "farm.attention_loops", "farm.product", "farm.shifted", "farm.weighted"


class Masking(StrEnum):
    """How a schedule can bound a score from above without computing its product."""

    # It cannot, or nothing in the score depends on the key.
    NONE = auto()
    # If the score of a NaN is no NaN, then a mask has put that in the place of any product.
    SELECTED = auto()
    # The score is monotonic in the product, so it lies between the scores of any two bounds on that.
    ADDED = auto()


@dataclass(frozen=True)
class AttentionForm:
    """What the front end knows of an attention beyond its ops. `LOOPS` has it as the attribute `form`."""

    # Neither K nor V changes along these loops: the queries, and the heads of a group. Other outer ones are batches.
    row_loops: tuple[int, ...]
    masking: Masking
    # These are true if the neighbours in memory are the same feature or column of adjacent keys.
    is_k_along_keys: bool
    is_v_along_keys: bool
    # These are true if the program gives both operands of that matmul as bf16.
    has_bf16_product: bool
    has_bf16_weights: bool
    # These are the types in which matrix instructions may take the operands of both matmuls, fastest first.
    operand_types: tuple[str, ...]

    def text(self) -> str:
        return json.dumps(vars(self))

    @staticmethod
    def parse(text: str) -> "AttentionForm":
        fields = json.loads(text)
        fields |= {name: tuple(fields[name]) for name in ("row_loops", "operand_types")}
        return AttentionForm(masking=Masking(fields.pop("masking")), **fields)
