"""The main loop of the `specialize` stage: walks the legalized function, and lowers each op into the graph.

A function of `farm` ops on tensors goes in. A host program on buffers comes out, with shape checks, allocations,
control flow and a ranked `linalg.generic` for each kernel. For `tanh(x) + y` on two `tensor<?xf32>`, it is roughly

    func.func @program(%state: !llvm.ptr, %x: memref<?xf32>, %y: memref<?xf32>) -> memref<?xf32> {
      "farm.check"(%is_equal, %size, %other) {message = "stablehlo.add: the shapes [%d] and [%d] do not match"}
      %out = memref.alloc(%size) : memref<?xf32>
      linalg.generic ins(%x, %y) outs(%out) { ... func.call @tanh ... func.call @add ... }
      func.call @farm_set_result_shape(%state, 0, %shape)
      return %out
    }

`ops/` has the lowerings. The caller supplies the `Fuser` that forms the kernels: see `fusion/stage.py`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from workers.compiler.frontend.graph.buffers import view
from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.fuser import Fuser
from workers.compiler.frontend.graph.host_calls import HostCalls
from workers.compiler.frontend.graph.nodes import Elementwise, Node, Stored, identity, is_cheap, leaves_of
from workers.compiler.frontend.graph.origins import recording_origins
from workers.compiler.frontend.graph.reading import post_order
from workers.compiler.frontend.graph.settings import SpecializeSettings
from workers.compiler.frontend.graph.shapes import Shapes, Unranked
from workers.compiler.frontend.ops.attention.lowering import lower_attention
from workers.compiler.frontend.ops.attention.pattern import AttentionOps, find_attention
from workers.compiler.frontend.ops.linear_algebra.results import MatmulResults
from workers.compiler.frontend.ops.op import TensorOp, signless
from workers.compiler.frontend.ops.table import LOWERINGS, PRIMITIVES
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import POINTER, Block, Op, TensorType, Use, Value, body_of, ops_in
from workers.compiler.ir.marks import SHARED_MEMORY
from workers.compiler.ir.program import ENTRY, Program
from workers.compiler.ir.signature import Signature

# These ops, of any dialect, have effects or may contain ops that do, so two with equal operands are never merged.
_WITH_EFFECTS = ("assert", "case", "custom_call", "if", "launch_func", "while")
# A value with several users that reads this many whole tensors is computed once, and not in each user's kernel. This
# happens when an op of `LOWERINGS` uses it: elementwise ops and the other `PRIMITIVES` leave it lazy.
_MIN_READS_TO_SHARE = 3
# The first of these read a part of their first operand, and the second overwrite one.
_SLICES = (".slice", ".dynamic_slice", ".real_dynamic_slice", ".gather", ".dynamic_gather")
_UPDATES = (".dynamic_update_slice", ".scatter")


def lower_program(legalized: Program, settings: SpecializeSettings, new_fuser: Callable[[Shapes], Fuser]) -> Program:
    """Return a copy of the program in which the host program has replaced the entry function."""
    program = replace(legalized, module=front.copy_of(legalized.module))
    source = program.function
    with front.at(body_of(program.module)), front.located(source.location), recording_origins() as origins:
        function = front.function(ENTRY, [POINTER, *map(_buffer_type, program.signature.arguments)], public=True)
        if settings.shares_memory:
            function.attributes[SHARED_MEMORY] = front.attribute("unit")
        state, *buffers = body_of(function).arguments
        with front.at(body_of(function)):
            shapes = Shapes(HostCalls(front, state))
            graph = GraphBuilder(program.module, shapes, new_fuser(shapes), settings)
            results = _Walker(graph).lower_entry(source, buffers, program.signature)
        front.finish(function, results)
        graph.fuser.finish(function)
    graph.host.declare_called(program.module)
    source.erase()
    return replace(program, origins=origins)


def _buffer_type(argument: TensorType) -> str:
    """An unranked argument arrives as a flat buffer."""
    sizes = (None,) if argument.sizes is None else argument.sizes
    return f"memref<{TensorType(signless(argument), sizes).body}>"


def _overwrites(use: Use) -> bool:
    return use.operand_number == 0 and use.owner.operation.name.endswith(_UPDATES)


class _Walker:
    def __init__(self, graph: GraphBuilder) -> None:
        self._graph = graph
        self._shapes = graph.shapes
        self._nodes: dict[Value, Node] = {}
        self._matmul_results = MatmulResults(graph)

    def lower_entry(self, source: Op, buffers: Sequence[Value], signature: Signature) -> list[Value]:
        """Lower the entry function, and return the buffers of its results."""
        block = body_of(source)
        arguments = [
            self._argument(number, TensorType.of(argument.type), buffer)
            for number, (argument, buffer) in enumerate(zip(block.arguments, buffers, strict=True))
        ]
        results = list(map(self._as_declared, self._lower_block(block, arguments), signature.results))
        donated_to = {results[donation.result] for donation in signature.donations}
        stored = self._graph.fuser.materialize(results, in_place=donated_to)
        for number, node in enumerate(stored):
            self._graph.host.run("set_result_shape", number, self._shapes.record(self._shapes.canonical(node.shape)))
        return [node.buffer for node in stored]

    def _argument(self, number: int, type_: TensorType, buffer: Value) -> Node:
        """Make the node of the argument at this position, and check its run-time shape against a ranked type."""
        shape = Unranked(frozenset({number}), self._graph.host.call("argument_shape", number))
        if type_.sizes is None:
            return Stored(signless(type_), shape, buffer)
        message = f"argument {number} has shape %s, but the kernel takes {type_}"
        return Stored(signless(type_), self._shapes.ranked(shape, type_.sizes, message), buffer)

    def _lower_block(self, block: Block, arguments: Sequence[Node]) -> list[Node]:
        """Lower a block's ops, eliminating common subexpressions, and return the nodes that it yields."""
        self._nodes.update(zip(block.arguments, arguments, strict=True))
        *ops, terminator = ops_in(block)
        found = find_attention(ops, self._graph.module) if self._graph.settings.fuses_attention else []
        attention_of = {op: attention for attention in found for op in attention.ops}
        leaving, results_so_far = set(terminator.operands), list[Value]()
        for op in ops:
            if op.name.endswith(_UPDATES):
                self._store_results_behind(op, [self._nodes[value] for value in results_so_far if value in self._nodes])
            results_so_far += [value for value in op.results if value in leaving]
            if op not in attention_of:
                self._lower_once(op)
            elif op == attention_of[op].ops[-1]:
                self._lower_attention(attention_of[op])
        return [self._nodes[value] for value in terminator.operands]

    def _lower_once(self, op: Op) -> None:
        # An op with effects is its own key. `lowered` forgets what a branch or a loop added when that scope ends.
        key = op if op.name.rpartition(".")[2] in _WITH_EFFECTS else self._key_of(op, {})
        if key is op or key not in self._graph.lowered:
            with front.located(op.location):
                self._graph.lowered[key] = self._lower_op(op)
        self._nodes.update(zip(op.results, self._graph.lowered[key], strict=True))
        if self._graph.settings.saves_launches:
            self._matmul_results.follow(op, self._nodes)

    def _lower_attention(self, attention: AttentionOps) -> None:
        """Lower all the ops of an attention where its last one is: as one kernel if their sizes allow it."""
        result = attention.result.value
        with front.located(attention.ops[-1].location):
            if node := lower_attention(self._graph, attention, self._nodes):
                self._nodes[result] = self._as_declared(node, TensorType.of(result.type))
                return
        for op in attention.ops:
            self._lower_once(op)

    def _store_results_behind(self, update: Op, results: Sequence[Node]) -> None:
        """Compute now those of a block's results that an update's new elements are made from, as a scan's often are.

        They need buffers anyway, and the update can then read those, where it would compute them a second time.
        """
        value = update.operands[1 if update.name.endswith("_slice") else -1]
        behind = [node for node, _ in post_order([(self._nodes[value], identity(self._nodes[value].shape))])]
        shared = [node for node in results if node in behind and node.shape != () and not is_cheap(node)]
        if shared := [node for node in shared if not self._graph.host_values.is_on_host(node)]:
            self._graph.fuser.materialize(shared)
            rebuilt: dict[Node, Node] = {}
            for node in behind:
                rebuilt[node] = latest = self._graph.fuser.latest(node)
                if latest is node and isinstance(node, Elementwise):
                    rebuilt[node] = replace(node, inputs=[(rebuilt[each], dims) for each, dims in node.inputs])
            self._graph.fuser.replace(behind[-1], rebuilt[behind[-1]])

    def _key_of(self, op: Op, local: dict[Value, int]) -> Hashable:
        """Return a key that ops with equal results share. `local` numbers the values inside the op's regions."""
        operands = tuple(local[value] if value in local else self._nodes[value] for value in op.operands)
        regions: list[Hashable] = []
        for block in (block for region in op.regions for block in region.blocks):
            regions.append(tuple(argument.type for argument in block.arguments))
            # The generator sees `local` grow, so each value gets the next number.
            local.update((argument, len(local)) for argument in block.arguments)
            for nested in ops_in(block):
                regions.append((self._key_of(nested, local),))
                local.update((result, len(local)) for result in nested.results)
        # The bindings cannot read the value of a complex constant, so each constant is its own key.
        attributes = op if op.name == "arith.constant" else tuple((name, op.attributes[name]) for name in op.attributes)
        return op.name, attributes, operands, tuple(result.type for result in op.results), tuple(regions)

    def _lower_op(self, op: Op) -> list[Node]:
        operands = [self._nodes[operand] for operand in op.operands]
        tensor_op = TensorOp(op, operands, self._graph, self._nodes, self._lower_block)
        lowering = PRIMITIVES.get(op.name)
        if lowering is None:
            lowering = LOWERINGS[tensor_op.name]
            self._materialize_shared(op, operands)
        results = list(map(self._as_declared, lowering(tensor_op), tensor_op.results))
        # A lazy slice would keep its tensor alive past an update, which would then have to copy all of it.
        if op.name.endswith(_SLICES) and any(map(_overwrites, op.operands[0].uses)):
            return [
                node if self._graph.host_values.is_on_host(node) else self._graph.materialize(node) for node in results
            ]
        return results

    def _materialize_shared(self, op: Op, operands: Sequence[Node]) -> None:
        """Compute once those operands that several kernels would otherwise each compute from many tensors."""
        for value, node in zip(op.operands, operands, strict=True):
            if len(list(value.uses)) > 1:
                whole_reads = sum(leaf.shape == node.shape and node.shape != () for leaf, _ in leaves_of(node))
                if whole_reads >= _MIN_READS_TO_SHARE:
                    self._graph.materialize(node)

    def _as_declared(self, node: Node, type_: TensorType) -> Node:
        """Check a node against the type that the source gives its value. A ranked type gives the node a rank."""
        if type_.sizes is None:
            return node
        if isinstance(node.shape, Unranked):
            sizes = self._shapes.ranked(node.shape, type_.sizes, f"a value of shape %s does not fit its type, {type_}")
            return Stored(node.element, sizes, view(self._graph.materialize(node).buffer, sizes))
        self._shapes.check_type(node.shape, type_)
        return node
