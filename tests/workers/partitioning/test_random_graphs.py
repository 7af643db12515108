"""What holds for the clusters of any graph."""

import itertools
import random

import numpy as np
import pytest

import farm
from tests.support import assert_same
from tests.support.graphs import Graph, interpret

TYPE = "tensor<?xi32>"
ARITIES = {"Neg": 1, "Abs": 1, "Identity": 1, "AddV2": 2, "Sub": 2, "Mul": 2, "Maximum": 2}
INPUTS = (np.arange(-3, 4, dtype=np.int32), np.arange(7, 0, -1, dtype=np.int32))


class RandomGraph:
    """`Cumsum` is a pure op that no tier has, and `Swap` exchanges its operand with a variable."""

    def __init__(self, seed, size):
        chance, graph = random.Random(seed), Graph(TYPE, TYPE)
        axis = graph.constant(0)
        # By line: the op, and the lines that it must follow.
        self.ops, self.after = {}, {}
        lines, unread, last_swap = {"%x0": None, "%x1": None}, set(), None
        share_outside = chance.choice([0.1, 0.25, 0.5])
        for line in range(3, size + 3):
            op = chance.choice(["Cumsum", "Swap"] if chance.random() < share_outside else list(ARITIES))
            operands = chance.choices(list(lines)[-chance.choice([3, 12]) :], k=ARITIES.get(op, 1))
            result = graph.op(op, *operands, *[axis] * (op == "Cumsum"))
            self.ops[line] = op
            self.after[line] = {*map(lines.get, operands), last_swap if op == "Swap" else None} - {None}
            last_swap = line if op == "Swap" else last_swap
            lines[result] = line
            unread = unread - set(operands) | {result}
        self.text = graph.returning(*sorted(unread))

    def has_cycle(self, clusters):
        unit = {line: line for line in self.ops} | {line: min(each) for each in clusters for line in each}
        waits = {each: set() for each in unit.values()}
        for line, earlier in self.after.items():
            waits[unit[line]] |= {unit[each] for each in earlier} - {unit[line]}
        while ready := {each for each in waits if not waits[each]}:
            waits = {each: earlier - ready for each, earlier in waits.items() if each not in ready}
        return bool(waits)


def run(text, kernels=None):
    """The results, and everything that the variable held."""
    history = [INPUTS[0]]

    def swap(value):
        history.append(value)
        return history[-2]

    return [*interpret(text, INPUTS, kernels, {"Swap": swap}), *history]


def interpreted(source):
    return lambda *arguments: interpret(source, arguments)


def lines_of(partition):
    return [{each.line for each in cluster.ops} for cluster in partition.clusters]


def assert_same_results(graph, partition, load=interpreted):
    kernels = {cluster.name: load(cluster.source) for cluster in partition.clusters}
    for got, want in zip(run(partition.remaining, kernels), run(graph.text), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("seed", range(20))
def test_clusters_are_acyclic_and_maximal_and_change_no_result(cut, seed):
    graph = RandomGraph(seed, 40)
    clusters = lines_of(partition := cut(graph.text))
    assert sorted(itertools.chain(*clusters)) == [line for line, op in graph.ops.items() if op in ARITIES]
    assert not graph.has_cycle(clusters)
    for first, second in itertools.combinations(clusters, 2):
        assert graph.has_cycle([first | second, *(each for each in clusters if each not in (first, second))])
    assert_same_results(graph, partition, farm.compile if seed < 2 else interpreted)


@pytest.mark.parametrize("seed", range(40, 49))
def test_sizes_are_kept_to_and_every_op_is_accounted_for(cut, seed):
    graph, smallest = RandomGraph(seed, 60), 1 + seed % 3
    clusters = lines_of(partition := cut(graph.text, min_cluster_size=smallest, max_cluster_size=5))
    assert all(smallest <= len(each) <= 5 for each in clusters)
    assert sorted(itertools.chain(*clusters, (each.line for each in partition.left_out))) == [2, *graph.ops]
    assert not graph.has_cycle(clusters)
    assert_same_results(graph, partition)


def test_thousands_of_ops_with_hundreds_that_the_compiler_refuses(cut):
    graph, value = Graph(TYPE), "%x0"
    for number in range(2000):
        value = graph.op("Sin" if number % 10 == 9 else "Neg", value)
    partition = cut(graph.returning(value))
    assert [cluster.size for cluster in partition.clusters] == [9] * 200
    assert [each.reason for each in partition.left_out] == ["refused"] * 200
