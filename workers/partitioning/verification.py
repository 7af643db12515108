"""Shows a cluster to the stages that all targets share, which have the last word on types, attributes and shapes."""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from workers.compiler.frontend.tiers import Policy
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.stages import PIPELINES
from workers.partitioning.constraints import unmet_needs
from workers.partitioning.graph import Node
from workers.partitioning.outlining import outline
from workers.partitioning.screening import Exclusion
from workers.spec.options import Options
from workers.spec.targets import TARGETS

_SHARED_STAGES = [stage for stage in PIPELINES["cpu"] if stage in PIPELINES["ptx"]]


class _Refusal(NamedTuple):
    message: str
    line: int

    def of(self, node: Node) -> Exclusion:
        return Exclusion("refused", f"does not compile: {self.message.removeprefix(repr(node.name)).strip()}")


class Verifier:
    def __init__(self) -> None:
        self._verdicts: dict[str, _Refusal | None] = {}

    def refused(self, members: Sequence[Node], policies: Mapping[Node, Policy]) -> dict[Node, Exclusion]:
        """Some of the members that keep this cluster from compiling, and none if it does."""
        whole = outline(members)
        if not (refusal := self._verdict(whole.text)):
            return {}
        culprit = whole.member_at(refusal.line) or self._first_to_fail(members)
        found = {culprit: refusal.of(culprit)}
        # The compiler stops at the first. Trying ops alone finds most of the others in this same round.
        for node in members:
            is_elementwise = policies[node].tier == "tier0"
            if (is_elementwise or node.name == culprit.name) and not unmet_needs([node], policies):
                own = self._verdict(outline([node]).text)
                # Any other op may fail alone for want of what the compiler infers from its cluster.
                if own and (is_elementwise or own.message == refusal.message):
                    found[node] = own.of(node)
        return found

    def _first_to_fail(self, members: Sequence[Node]) -> Node:
        def fails_through(last: int) -> bool:
            return self._verdict(outline(members[: last + 1]).text) is not None

        return members[bisect.bisect_left(range(len(members) - 1), True, key=fails_through)]

    def _verdict(self, text: str) -> _Refusal | None:
        if text not in self._verdicts:
            self._verdicts[text] = _compile(text)
        return self._verdicts[text]


def _compile(text: str) -> _Refusal | None:
    try:
        program: object = text.encode()
        for stage in _SHARED_STAGES:
            program = stage.run(program, stage.settings(TARGETS["x86-64"], Options()))
    except Diagnostic as error:
        return _Refusal(error.message, error.position.line if error.position and error.position.is_in_source else 0)
    except MemoryError:
        raise
    except Exception as error:
        # One op that trips the compiler should not cost the rest of the graph its clusters.
        return _Refusal(f"the compiler failed with {type(error).__name__}: {str(error)[:200]}", 0)
    return None
