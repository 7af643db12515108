"""Partitions every block of every function in a source.

A graph's source goes in. A `Partition` comes out: each cluster's source, the remaining graph with calls in their place,
and the reason why each other op was left out.
"""

import itertools
from collections.abc import Callable

from workers.compiler.frontend.parse.formats import is_binary
from workers.compiler.frontend.parse.stage import parse
from workers.compiler.frontend.parse.text import decode
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Block, Op, body_of, is_used, ops_in, symbol_of
from workers.compiler.ir.diagnostics import Diagnostic, blank_locations, position_in_source
from workers.compiler.ir.signature import functions_in
from workers.partitioning import islands
from workers.partitioning.graph import Node, line_and_column, read_block
from workers.partitioning.outlining import outline
from workers.partitioning.ranks import infer_ranks
from workers.partitioning.rewriting import Call, rewrite, topological_order
from workers.partitioning.screening import Exclusion
from workers.partitioning.selection import select
from workers.partitioning.verification import Verifier
from workers.spec.messages import Cluster, Failure, GraphOp, LeftOut, Outcome, Partition, Partitioning

_GENERIC_FORM = "Print the graph in the generic form, as `tf-opt --mlir-print-op-generic` does."


def run(source: bytes, settings: Partitioning, announce: Callable[[str, list[int]], None]) -> Outcome:
    """Partition a source, or describe why it cannot be.

    `announce` is told the name of each stage as it starts, and which outcomes wait on it. Here there is only outcome 0.
    """
    try:
        announce(stage := "parse", [0])
        # Without its `loc(…)` annotation, an op is located at its own line of this file.
        has_locations = b"loc(" in source and not is_binary(source)
        module = parse(blank_locations(decode(source)).encode() if has_locations else source)
        announce(stage := "partition", [0])
        return Outcome(partition=_Partitioner(module, settings, has_lines=not is_binary(source)).run())
    except Diagnostic as error:
        at = error.position if error.position and error.position.is_in_source else None
        line, column = (at.line, at.column) if at else (None, None)
        hint = _GENERIC_FORM if "custom op 'tf_" in error.message else error.hint
        failure = Failure(kind="diagnostic", stage=stage, message=error.message, hint=hint, line=line, column=column)
        return Outcome(failure=failure)


class _Partitioner:
    def __init__(self, module: Op, settings: Partitioning, has_lines: bool) -> None:
        self._module = module
        self._settings = settings
        self._has_lines = has_lines
        self._verifier = Verifier()
        taken = {symbol_of(op) for op in ops_in(body_of(module)) if "sym_name" in op.attributes}
        numbered = (f"{settings.name}_cluster_{number}" for number in itertools.count())
        self._names = (name for name in numbered if name not in taken)
        self._clusters: list[Cluster] = []
        self._excluded: dict[Node, Exclusion] = {}
        self._copied_constants: set[Op] = set()

    def run(self) -> Partition:
        if not (functions := functions_in(self._module)):
            raise Diagnostic("the source defines no function", "Add a `func.func @main`.", position_in_source(1, 1))
        for function in functions.values():
            for block in function.regions[0].blocks:
                # MLIR's verifier lets an unregistered op end a block, since it might be a terminator.
                if (last := ops_in(block)[-1]).name.startswith("tf."):
                    raise Diagnostic("the function does not end in `return`", "Add one.", last.location)
                self._partition(block)
        self._erase_copied_constants()
        self._module.verify()
        left_out = [
            LeftOut(**dict(self._described(node.op)), reason=exclusion.reason, message=exclusion.message)
            for node, exclusion in self._excluded.items()
            if node.name not in (islands.GRAPH, islands.ISLAND)
        ]
        left_out.sort(key=lambda each: (each.line or 0, each.column or 0))
        return Partition(remaining=self._module.get_asm(), clusters=tuple(self._clusters), left_out=tuple(left_out))

    def _partition(self, block: Block) -> None:
        """Partition a block, and then the blocks inside the ops that stay out."""
        nodes = read_block(block)
        infer_ranks(nodes)
        clusters, excluded = select(nodes, self._settings, self._verifier)
        self._excluded |= excluded
        if clusters:
            order = list(topological_order(nodes, clusters))
            by_leader = {members[-1]: members for members in clusters}
            rewrite(block, order, [self._add(by_leader[node]) for node in order if node in by_leader])
        for node in nodes:
            if node in excluded:
                for inner in [inner for region in node.op.regions for inner in region.blocks]:
                    self._partition(inner)

    def _add(self, members: list[Node]) -> Call:
        """Name a cluster, record its source, and declare its function in the remaining graph."""
        name, kernel = next(self._names), outline(members)
        # The declaration has the graph's own types, while the cluster's source may have ranks that were inferred.
        arguments, results = ([tensor.value.type for tensor in each] for each in (kernel.arguments, kernel.results))
        with front.at(body_of(self._module)):
            front.declare(name, arguments, results)
        # A line that is not its member's own op is a constant.
        self._copied_constants.update(line.op for line in kernel.lines if line.op != line.member.op)
        self._clusters.append(
            Cluster(
                name=name,
                source=kernel.text,
                size=len(members),
                arguments=tuple(str(tensor.type) for tensor in kernel.arguments),
                results=tuple(map(str, results)),
                ops=tuple(self._described(line.op) for line in kernel.lines),
            )
        )
        return Call(name, members, kernel)

    def _erase_copied_constants(self) -> None:
        """Erase the constants that only clusters used.

        This comes last of all, since a nested block may use the constants of the block around it.
        """
        for node in list(self._excluded):
            if node.op in self._copied_constants and not any(map(is_used, node.outer.results)):
                del self._excluded[node]
                node.outer.erase()

    def _described(self, op: Op) -> GraphOp:
        # A binary source has no lines, and the locations in it are those of whatever it was made from.
        line, column = (self._has_lines and line_and_column(op)) or (None, None)
        return GraphOp(op=op.name, line=line, column=column)
