"""Which ops join a cluster, and what is said of those that do not."""

import re

import numpy as np
import pytest

import farm
from tests.support import CRASHES, assert_close, numbered
from tests.support.graphs import MATRIX, UNRANKED, VECTOR, Graph, interpret

RESOURCE = "tensor<!tf_type.resource<tensor<?xf32>>>"


def members(partition):
    return [[each.op[3:] for each in cluster.ops if each.op != "tf.Const"] for cluster in partition.clusters]


def reasons(partition):
    return {each.op[3:]: each.reason for each in partition.left_out if each.op != "tf.Const"}


def message_for(partition, op):
    return next(each.message for each in partition.left_out if each.op == f"tf.{op}")


def sequence(partition):
    return re.findall(r'(?:"tf\.|call @g_)(?!Const)(\w+)', partition.remaining)


def assert_runs_as(text, partition, *arguments):
    kernels = {cluster.name: farm.compile(cluster.source) for cluster in partition.clusters}
    for got, want in zip(interpret(partition.remaining, arguments, kernels), interpret(text, arguments), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(
    ("tier", "outside"),
    [
        ("tier0", {"Transpose", "Shape", "Sum", "MatMul"}),
        ("tier1", {"Shape", "Sum", "MatMul"}),
        ("tier1metadata", {"Sum", "MatMul"}),
        ("tier1reductions", {"Shape", "MatMul"}),
        ("all", set()),
    ],
)
def test_each_tier_takes_its_own_ops(cut, tier, outside):
    graph = Graph(MATRIX)
    text = graph.returning(
        graph.op("Erfc", "%x0"),
        graph.op("Transpose", "%x0", graph.constant([1, 0])),
        graph.op("Shape", "%x0", to="tensor<2xi32>"),
        graph.op("Sum", "%x0", graph.constant(0), to=VECTOR),
        graph.op("MatMul", "%x0", "%x0"),
    )
    partition = cut(text, tier=tier)
    assert reasons(partition) == dict.fromkeys(outside, "tier")
    assert [cluster.size for cluster in partition.clusters] == [5 - len(outside)]


def every_op():
    graph = Graph("tensor<4x4xf32>", "tensor<2x1xi32>", "tensor<2x4xf32>", "tensor<4xf32>", "tensor<4xi1>")
    zero, one, pair, ones = (graph.constant(value) for value in (0, 1, [4, 4], [1, 1]))
    number = graph.constant(1.0, "f32")
    fused = 'fused_ops = ["BiasAdd", "Relu"]'
    return graph.returning(
        *(graph.op(name, "%x0", zero, to=UNRANKED) for name in ("Max", "Mean", "Min", "Prod", "Sum", "ExpandDims")),
        *(graph.op(name, "%x4", zero, to="tensor<i1>") for name in ("All", "Any")),
        *(graph.op(name, "%x0") for name in ("Softmax", "LogSoftmax", "Squeeze")),
        *(graph.op(name, "%x0", "%x0", to=UNRANKED) for name in ("MatMul", "BatchMatMulV2", "Pack")),
        *(graph.op(name, "%x0", "%x1", to=UNRANKED) for name in ("Gather", "GatherNd")),
        *(graph.op(f"TensorScatter{name}", "%x0", "%x1", "%x2") for name in ("Add", "Max", "Min", "Sub", "Update")),
        *(graph.op(name, "%x0", pair) for name in ("Reshape", "BroadcastTo")),
        graph.op("_FusedMatMul", "%x0", "%x0", "%x3", attributes=fused),
        graph.op("GatherV2", "%x0", "%x1", one, to=UNRANKED),
        graph.op("ScatterNd", "%x1", "%x2", pair, to=UNRANKED),
        graph.op("ConcatV2", "%x0", "%x0", "%x2", zero, to=UNRANKED),
        graph.op("Fill", pair, number, to=UNRANKED),
        graph.op("OneHot", "%x1", one, number, number, to=UNRANKED),
        graph.op("Range", zero, one, one, to="tensor<?xi32>"),
        graph.op("Slice", "%x0", ones, ones, to=UNRANKED),
        graph.op("StridedSlice", "%x0", ones, pair, ones, to=UNRANKED),
    )


def test_every_op_of_the_last_tier_joins_one_cluster_that_compiles(cut):
    partition = cut(every_op())
    assert partition.left_out == ()
    (cluster,) = partition.clusters
    assert len(farm.compile(cluster.source).metadata["signature"]["results"]) == cluster.size == 32


def test_elementwise_ops_need_no_rank_and_may_be_unsigned(cut):
    graph = Graph("tensor<*xui8>")
    assert members(cut(graph.returning(graph.op("Identity", graph.op("Invert", "%x0"))))) == [["Invert", "Identity"]]


@pytest.mark.parametrize(("argument", "outside"), [(MATRIX, {}), (UNRANKED, {"Sum": "rank"})])
def test_a_needed_rank_is_followed_back_to_the_argument(cut, argument, outside):
    graph = Graph(argument)
    inner = graph.op("Tanh", graph.op("Exp", "%x0", to=UNRANKED))
    text = graph.returning(graph.op("Sum", inner, graph.constant(0), attributes="keep_dims = true"))
    partition = cut(text)
    assert reasons(partition) == outside
    if outside:
        assert "the rank of argument 0, a tensor<*xf32>" in message_for(partition, "Sum")
    assert_runs_as(text, partition, numbered(2, 3) / 10)


def test_an_op_that_leaves_takes_the_rank_that_it_would_have_given(cut):
    graph = Graph(MATRIX, "tensor<?xi32>")
    summed = graph.op("Sum", "%x0", "%x1", to=UNRANKED)
    assert reasons(cut(graph.returning(graph.op("Softmax", summed)))) == {"Sum": "value", "Softmax": "rank"}


def test_an_inferred_rank_crosses_from_one_cluster_to_the_next(cut):
    graph = Graph(VECTOR)
    value = graph.op("Tanh", graph.op("Reshape", "%x0", graph.constant([2, 3]), to=UNRANKED))
    value = graph.op("Sum", graph.op("AddV2", value, value), graph.constant(0), attributes="keep_dims = true")
    partition = cut(text := graph.returning(graph.op("Transpose", value, graph.constant([1, 0]))), max_cluster_size=1)
    assert [cluster.arguments for cluster in partition.clusters] == [(VECTOR,), *[(MATRIX,)] * 4]
    assert_runs_as(text, partition, numbered(6))


@pytest.mark.parametrize(("shape", "outside"), [("tensor<2xi32>", {}), ("tensor<?xi32>", {"Reshape": "shape"})])
def test_a_shape_operand_needs_only_its_length(cut, shape, outside):
    graph = Graph(VECTOR, shape)
    text = graph.returning(graph.op("Reshape", "%x0", "%x1", to=UNRANKED))
    partition = cut(text)
    assert reasons(partition) == outside
    assert_runs_as(text, partition, numbered(6), np.array([3, 2], np.int32))


def test_the_op_that_tells_a_length_joins_the_cluster_that_needs_it(cut):
    graph = Graph(MATRIX)
    grown = graph.op("Exp", "%x0")
    shape = graph.op("Shape", grown, to="tensor<?xi32>")
    text = graph.returning(graph.op("Reshape", graph.op("Cumsum", grown, graph.constant(0)), shape))
    partition = cut(text)
    assert members(partition) == [["Exp"], ["Shape", "Reshape"]]
    assert_runs_as(text, partition, numbered(2, 3) / 10)


def test_an_op_stays_out_if_learning_a_length_would_form_a_cycle(cut):
    graph = Graph(MATRIX)
    shape = graph.op("Shape", "%x0", to="tensor<?xi32>")
    text = graph.returning(graph.op("Reshape", graph.op("RandomUniform", shape, to=MATRIX), shape))
    assert reasons(cut(text)) == {"RandomUniform": "tier", "Reshape": "cycle"}


@pytest.mark.parametrize(
    ("axes", "element", "said"),
    [([0] * 17, "i32", "at most 16 elements"), ([[0]], "i32", "not an integer scalar"), (0.0, "f32", "not an integer")],
)
def test_a_needed_value_is_a_small_integer_scalar_or_vector(cut, axes, element, said):
    graph = Graph(MATRIX)
    partition = cut(graph.returning(graph.op("Sum", "%x0", graph.constant(axes, element), to=VECTOR)))
    assert reasons(partition) == {"Sum": "value"}
    assert said in message_for(partition, "Sum")


def test_a_needed_value_may_be_computed_from_constants_but_not_from_an_argument(cut):
    graph = Graph(MATRIX, "tensor<i32>")
    known, unknown = (graph.op("Sub", each, graph.constant(1)) for each in (graph.constant(2), "%x1"))
    text = graph.returning(*(graph.op("Sum", "%x0", axis, attributes="keep_dims = true") for axis in (known, unknown)))
    partition = cut(text)
    assert members(partition) == [["Sub", "Sub", "Sum"]]
    assert "for that the value of argument 1" in message_for(partition, "Sum")
    assert_runs_as(text, partition, numbered(2, 3), np.array(1, np.int32))


@pytest.mark.parametrize(("length", "arguments"), [(16, 1), (17, 2)])
def test_small_constants_are_sunk_into_each_cluster_and_large_ones_are_arguments(cut, length, arguments):
    graph = Graph(f"tensor<{length}xf32>")
    weights = graph.constant(numbered(length).tolist(), "f32")
    summed = graph.op("Cumsum", graph.op("Mul", "%x0", weights), graph.constant(0))
    partition = cut(text := graph.returning(graph.op("AddV2", summed, weights)))
    assert [len(cluster.arguments) for cluster in partition.clusters] == [arguments] * 2
    assert partition.remaining.count("tf.Const") == arguments
    assert_runs_as(text, partition, numbered(length))


def test_each_op_that_stays_out_has_its_line_and_reason(cut):
    graph = Graph(MATRIX, "tensor<2x!tf_type.string>", "tensor<2xi32>", "tensor<3xi32>")
    graph.op("Cos", "%x0")
    text = graph.returning(
        graph.op("Identity", "%x1"),
        graph.op("_FusedMatMul", "%x0", "%x0", "%x0", attributes='fused_ops = ["FusedBatchNorm"]'),
        graph.op("Equal", "%x2", "%x3", to="tensor<*xi1>", attributes="incompatible_shape_error = false"),
        graph.op("Sin", "%x2"),
        graph.op("AddV2", "%x2", "%x3"),
        graph.op("Mul", "%x2"),
        graph.op("Squeeze", "%x0", to=UNRANKED),
        graph.op("Neg", "%x2"),
    )
    partition = cut(text)
    expected = ["unused", "type", "attribute", "attribute", "refused", "refused", "refused", "shape"]
    assert [(each.line, each.reason) for each in partition.left_out] == list(enumerate(expected, 2))
    assert "does not take i32" in message_for(partition, "Sin")
    assert members(partition) == [["Neg"]]


def test_a_small_cluster_says_whether_a_cycle_kept_it_small(cut):
    graph = Graph(VECTOR)
    first = graph.op("Exp", "%x0")
    second = graph.op("Abs", graph.op("AddV2", first, graph.op("Cumsum", first, axis := graph.constant(0))))
    partition = cut(graph.returning(graph.op("Neg", graph.op("Cumsum", second, axis))), min_cluster_size=2)
    assert members(partition) == [["AddV2", "Abs"]]
    assert reasons(partition) == {"Exp": "cycle", "Cumsum": "tier", "Neg": "small"}


@pytest.mark.parametrize(("smallest", "sizes"), [(1, [10, 10, 1]), (3, [7, 7, 7]), (8, [10, 10])])
def test_a_long_chain_is_cut_to_the_sizes_given(cut, smallest, sizes):
    graph, value = Graph(VECTOR), "%x0"
    for _ in range(21):
        value = graph.op("Tanh", value)
    partition = cut(graph.returning(value), min_cluster_size=smallest, max_cluster_size=10)
    assert [cluster.size for cluster in partition.clusters] == sizes
    assert partition.clusters[0].source == partition.clusters[1].source


def test_ops_on_different_devices_are_kept_apart(cut):
    graph = Graph(VECTOR)
    on_gpu = graph.op("Exp", "%x0", attributes='device = "/GPU:0"')
    partition = cut(graph.returning(graph.op("Neg", on_gpu, attributes='device = "/CPU:0"')))
    assert re.findall(r'call @.*device = "(.*)"', partition.remaining) == ["/GPU:0", "/CPU:0"]


def test_no_cluster_spans_a_write_and_the_read_that_follows_it(cut):
    graph = Graph(VECTOR, RESOURCE)
    graph.op("AssignVariableOp", "%x1", stored := graph.op("Exp", "%x0"), to=[])
    text = graph.returning(graph.op("AddV2", stored, graph.op("ReadVariableOp", "%x1", to=VECTOR)))
    assert sequence(cut(text)) == ["cluster_0", "AssignVariableOp", "ReadVariableOp", "cluster_1"]


def test_no_op_moves_ahead_of_an_assertion(cut):
    graph = Graph("tensor<i32>")
    graph.op("Assert", graph.op("NotEqual", "%x0", graph.constant(0), to="tensor<i1>"), to=[])
    text = graph.returning(graph.op("Div", graph.constant(1), "%x0"))
    assert sequence(cut(text)) == ["cluster_0", "Assert", "cluster_1"]


def executor_graph(*islands, extra=""):
    """Each island is an op, its operand and the control token that it waits for, if any."""
    lines = [
        f'%v{number}, %c{number} = "tf_executor.island"({token}) ({{ %r = "tf.{op}"({operand}) : (T) -> T '
        f'"tf_executor.yield"(%r) : (T) -> () }}) : ({"C" if token else ""}) -> (T, C)'
        for number, (op, operand, token) in enumerate(islands)
    ]
    fetch = f'"tf_executor.fetch"(%v{len(islands) - 1}) : (T) -> ()'
    body = "\n".join(['%y = "tf_executor.graph"() ({', *lines, extra, fetch, "}) : () -> T", "return %y : T"])
    text = f"func.func @main(%x: T) -> T {{\n{body}\n}}"
    return re.sub(r"\bC\b", "!tf_executor.control", re.sub(r"\bT\b", VECTOR, text))


def test_islands_are_clustered_and_their_control_edges_kept(cut):
    islands = [("Exp", "%x", ""), ("Neg", "%v0", ""), ("Print", "%v1", ""), ("Abs", "%v1", "%c2"), ("Sin", "%v3", "")]
    partition = cut(executor_graph(*islands))
    assert members(partition) == [["Exp", "Neg"], ["Sin"]]
    assert reasons(partition) == {"Print": "tier", "Abs": "control"}
    printed = r'(%\d+):2 = "tf_executor.island"\(\) \(\{\n.*"tf.Print"'
    assert re.search(printed + r'[\s\S]*"tf_executor.island"\(\1#1\) \(\{\n.*"tf.Abs"', partition.remaining)
    assert partition.remaining.count("tf_executor.island") == 4


def test_a_graph_with_a_switch_is_left_alone(cut):
    partition = cut(
        executor_graph(("Exp", "%x", ""), extra='%s:3 = "tf_executor.Switch"(%x, %x) : (T, T) -> (T, T, C)')
    )
    assert (members(partition), reasons(partition)["Exp"]) == ([], "control")


def test_regions_and_other_functions_are_partitioned_where_they_stand(cut):
    text = """
    func.func @main(%p: tensor<i1>, %x: T) -> T {
      %two = "tf.Const"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
      %a = "tf.Exp"(%x) : (T) -> T
      %b = "tf.IfRegion"(%p) ({
        %c = "tf.Mul"(%a, %two) : (T, tensor<f32>) -> T
        "tf.Yield"(%c) : (T) -> ()
      }, {
        %d = func.call @g_cluster_0(%x) : (T) -> T
        "tf.Yield"(%d) : (T) -> ()
      }) : (tensor<i1>) -> T
      %e = "tf.Sub"(%a, %b) : (T, T) -> T
      return %e : T
    }
    func.func private @g_cluster_0(%x: T) -> T {
      %f = "tf.Neg"(%x) : (T) -> T
      return %f : T
    }"""
    partition = cut(re.sub(r"\bT\b", VECTOR, text))
    assert members(partition) == [["Exp"], ["Sub"], ["Mul"], ["Neg"]]
    assert sequence(partition)[:4] == ["cluster_1", "IfRegion", "cluster_3", "Yield"]
    assert "tf.Const" not in partition.remaining
    assert cut(partition.remaining).clusters == ()


def test_lines_are_the_files_own_whatever_locations_the_ops_carry(cut):
    graph = Graph(VECTOR)
    text = graph.returning(graph.op("Unknown", graph.op("Exp", "%x0"))).replace(")\n", ') loc("model.py":70:1)\n')
    partition = cut(text)
    assert [each.line for each in (*partition.clusters[0].ops, *partition.left_out)] == [2, 3]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "defines no function"),
        ('func.func @main() { "tf.NoOp"() : () -> () }', "does not end in `return`"),
        ("func.func @main() { tf_executor.graph { tf_executor.fetch } return }", "generic form"),
        (executor_graph(("Exp", "%v1", ""), ("Exp", "%v0", "")), "before it is defined"),
    ],
)
def test_what_is_no_graph_is_refused(cut, text, said):
    failure = cut(text)
    assert (failure.kind, failure.line is not None) == ("diagnostic", True)
    assert said in failure.message + failure.hint


def test_a_crash_is_reported_and_the_next_graph_is_partitioned(cut):
    assert cut(CRASHES).kind == "crash"
    graph = Graph(VECTOR)
    assert members(cut(graph.returning(graph.op("Cosh", "%x0")))) == [["Cosh"]]
