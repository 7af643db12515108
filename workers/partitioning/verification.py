"""Checks that a cluster compiles, by running it through the compiler's stages that all targets share.

Those stages have the last word on types, attributes and shapes, so the partitioner need not repeat their rules. They
run for x86-64 with the default options, and no backend runs, so a cluster can still fail on a limit of its real target.
"""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from workers.compiler.chains import COMMON_STAGES
from workers.compiler.frontend.parse.stage import parse
from workers.compiler.frontend.tiers import Policy
from workers.compiler.ir.diagnostics import Diagnostic
from workers.partitioning.constraints import unmet_needs
from workers.partitioning.graph import Node
from workers.partitioning.outlining import outline
from workers.partitioning.screening import Exclusion
from workers.spec.options import Options
from workers.spec.targets import TARGETS


@dataclass(frozen=True)
class _Refusal:
    """The compiler's message, and the line of the cluster's source that it names, or 0."""

    message: str
    line: int

    def as_exclusion(self, node: Node) -> Exclusion:
        # The compiler's message may start with the op's quoted name, which an exclusion leaves out.
        return Exclusion("refused", f"does not compile: {self.message.removeprefix(repr(node.name)).strip()}")


class Verifier:
    """Compiles clusters on trial, and remembers each verdict, since selection offers the same cluster many times."""

    def __init__(self) -> None:
        self._verdicts: dict[str, _Refusal | None] = {}

    def refused(self, members: Sequence[Node], policies: Mapping[Node, Policy]) -> dict[Node, Exclusion]:
        """Return at least one member that keeps the cluster from compiling, or nothing if it compiles."""
        whole = outline(members)
        if not (refusal := self._verdict(whole.text)):
            return {}
        culprit = whole.member_at(refusal.line) or self._first_to_fail(members)
        exclusions = {culprit: refusal.as_exclusion(culprit)}
        # The compiler stops at its first error. Trying each op alone finds most of the others in this same round.
        for node in members:
            is_elementwise = policies[node].tier == "tier0"
            if (is_elementwise or node.name == culprit.name) and not unmet_needs([node], policies):
                alone = self._verdict(outline([node]).text)
                # An op that is not elementwise may fail alone for want of what the compiler infers from its cluster,
                # so it is blamed only for the same error.
                if alone and (is_elementwise or alone.message == refusal.message):
                    exclusions[node] = alone.as_exclusion(node)
        return exclusions

    def _first_to_fail(self, members: Sequence[Node]) -> Node:
        """Find the member to blame by bisection, for an error that names no line."""

        def fails_through(last: int) -> bool:
            return self._verdict(outline(members[: last + 1]).text) is not None

        # The whole cluster is known to fail, so the last member is the answer if no shorter prefix does.
        return members[bisect.bisect_left(range(len(members) - 1), True, key=fails_through)]

    def _verdict(self, text: str) -> _Refusal | None:
        if text not in self._verdicts:
            self._verdicts[text] = _compile(text)
        return self._verdicts[text]


def _compile(text: str) -> _Refusal | None:
    try:
        program: object = parse(text.encode())
        for stage in COMMON_STAGES:
            settings = [stage.settings(TARGETS["x86-64"], Options())] if stage.settings else []
            program = stage.run(program, *settings)
    except Diagnostic as error:
        return _Refusal(error.message, error.position.line if error.position and error.position.is_in_source else 0)
    except MemoryError:
        raise
    except Exception as error:
        # One op that trips the compiler should not cost the rest of the graph its clusters.
        return _Refusal(f"the compiler failed with {type(error).__name__}: {str(error)[:200]}", 0)
    return None
