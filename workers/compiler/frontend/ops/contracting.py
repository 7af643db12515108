"""Sums of products: dots, einsums and convolutions."""

import math
import re
from collections.abc import Callable, Hashable, Sequence

from workers.compiler.frontend.graph.flow import Values, choose
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.graph.reduction import Reduction, reduce
from workers.compiler.frontend.graph.tensors import Tensors
from workers.compiler.frontend.ops.dot_algorithms import by_algorithm
from workers.compiler.frontend.ops.op import Lowering, TensorOp, accumulator_for
from workers.compiler.frontend.ops.reducing import axes_of, located
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Index, Int, product, unflatten
from workers.compiler.ir.marks import FACTORS

Labels = Sequence[Hashable]
_TILED = ("f32", "f64", "i32")
# Rows, columns and terms, and all their products.
_LEAST_TILED, _LEAST_TILED_WORK = (4, 8, 4), 2**15


def summed(
    t: Tensors, element: str, sizes: Index, terms: Int, term: Callable[[Index, Int], Value], **traits: bool
) -> Node:
    def add(left: Values, right: Values) -> Values:
        return [t.scalar("add", lambda x, y: x + y, [element] * 2, *left, *right)]

    def zero(_: Index) -> Values:
        return [t.number(0, element)]

    elements = [ELEMENTS[element].signless]
    return reduce(t, Reduction(elements, sizes, terms, lambda *at: [term(*at)], zero, add, commutes=True, **traits))[0]


def times(t: Tensors, element: str, left: Value, right: Value) -> Value:
    """A complex product is the plain formula: the stock one's care for infinities costs ten times as much."""
    if ELEMENTS[element].kind != "c":
        return t.scalar("multiply", lambda x, y: x * y, [element] * 2, left, right)
    return t.scalar(
        "plain product",
        lambda x, y: (x.real * y.real - x.imag * y.imag).with_imaginary(x.real * y.imag + x.imag * y.real),
        [element] * 2,
        left,
        right,
    )


def contracted(op: TensorOp, operands: Sequence[tuple[Node, Labels]], result: Labels) -> Node:
    """Dimensions with one label have one size, and those whose label is not in the result are summed over."""

    def dot(nodes: Sequence[Node], elements: Sequence[str], element: str) -> Node:
        labelled = [(node, labels) for node, (_, labels) in zip(nodes, operands, strict=True)]
        return _summed_products(op, labelled, elements, result, element)

    if op.name.endswith(".dot_general") and op.has("algorithm"):
        return by_algorithm(op, dot)
    element = _full_precision(op)
    return op.t.converted(dot([node for node, _ in operands], op.elements, element), element, op.results[0].element)


def _full_precision(op: TensorOp) -> str:
    """The type to multiply and add in. It rounds no floating-point operand, which meets any `precision_config`."""
    element = ELEMENTS[accumulator_for(op.results[0].element)]
    alike = [ELEMENTS[each] for each in op.elements[:2] if ELEMENTS[each].kind == element.kind and element.kind in "fc"]
    return max([element, *alike], key=lambda each: each.bits).name


def _summed_products(
    op: TensorOp, operands: Sequence[tuple[Node, Labels]], elements: Sequence[str], result: Labels, element: str
) -> Node:
    """`elements` are the operands' types, and `element` is that of the products and their sum."""
    t = op.t
    sizes: dict[Hashable, Int] = {}
    shapes = [t.sizes(node) for node, _ in operands]
    for shape, (_, labels) in zip(shapes, operands, strict=True):
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = t.same(sizes.get(label, size), size)
    t.check(f"{op.name}: the shapes {' and '.join(['%s'] * len(shapes))} do not match", [], *shapes)
    nodes, gone = [t.reread(node) for node, _ in operands], [label for label in sizes if label not in result]

    terms = product(sizes[label] for label in gone)
    groups = _product_groups([labels for _, labels in operands], result, sizes) if element in _TILED else None

    def term(index: Index, number: Int) -> Value:
        places = dict(zip(gone, unflatten(number, [sizes[each] for each in gone]), strict=True))
        for group, place in zip(groups or [[label] for label in result], index, strict=True):
            places.update(zip(group, unflatten(place, [sizes[label] for label in group]), strict=True))
        factors = [
            t.convert(t.read(node, [places[label] for label in labels]), own, element)
            for node, (_, labels), own in zip(nodes, operands, elements, strict=False)
        ]
        if groups:
            factors = list(front.op(FACTORS, factors, [each.type for each in factors]).results)
        return times(t, element, *factors) if factors[1:] else factors[0]

    wanted = [sizes[label] for label in result]
    if groups:
        order = [label for group in groups for label in group]
        loops = [product(sizes[label] for label in group) for group in groups]
        total = t.viewed(summed(t, element, loops, terms, term, is_product=True), [sizes[label] for label in order])
        if order != list(result):
            total = t.rearranged(total, wanted, list(map(result.index, order)))
    else:
        # Where one operand has every label, it is read once, and its layout decides.
        wide = [[label for label in labels if not sizes[label].is_exactly(1)] for _, labels in operands]
        largest = max(wide, key=len)
        is_read_once = bool(largest) and all(set(each) <= set(largest) for each in wide)
        is_along_rows = is_read_once and largest[-1] in gone
        is_down = is_read_once and not is_along_rows
        total = summed(t, element, wanted, terms, term, is_along_rows=is_along_rows, is_down_columns=is_down)
    return total


def _product_groups(operands: Sequence[Labels], result: Labels, sizes: dict[Hashable, Int]) -> list[Labels] | None:
    """The labels of the batch, the rows and the columns, if this is a matrix product that is worth tiling."""
    if len(operands) != 2:
        return None
    sides = [(True, True), (True, False), (False, True)]
    groups: list[Labels] = [
        [each for each in result if tuple(each in own for own in operands) == side] for side in sides
    ]
    summed_over = [label for label in sizes if label not in result]
    for group, least in zip((*groups[1:], summed_over), _LEAST_TILED, strict=True):
        if all(sizes[label].is_known for label in group) and math.prod(sizes[each].size for each in group) < least:
            return None
    is_small = all(size.is_known for size in sizes.values()) and product(sizes.values()).size < _LEAST_TILED_WORK
    return None if is_small else groups


def _dot_general(op: TensorOp) -> list[Node]:
    numbers = op.numbers("Dot", "dot_dimension_numbers")
    operands, free = [], []
    for side, node in zip(("lhs", "rhs"), op.operands, strict=True):
        shared = {
            dimension: (role, number)
            for role in ("batching", "contracting")
            for number, dimension in enumerate(getattr(numbers, f"{side}_{role}_dimensions"))
        }
        operands.append((node, [shared.get(at, (side, at)) for at in range(len(op.t.sizes(node)))]))
        free += [label for label in operands[-1][1] if label[0] == side]
    batch = [("batching", number) for number in range(len(numbers.lhs_batching_dimensions))]
    return [contracted(op, operands, [*batch, *free])]


def _dot(op: TensorOp) -> list[Node]:
    left, right = (len(op.t.sizes(node)) for node in op.operands)
    labels = ["ik"[2 - left :], "kj"[:right]]
    return [contracted(op, list(zip(op.operands, labels, strict=True)), "".join(labels).replace("k", ""))]


def _einsum(op: TensorOp) -> list[Node]:
    config = op.value("einsum_config").replace(" ", "")
    given, arrow, result = config.partition("->")
    ranks, parts = [len(op.t.sizes(node)) for node in op.operands], given.split(",")
    dots = [rank - len(part.replace("...", "")) for rank, part in zip(ranks, parts, strict=False)]

    def spelled(part: str, count: int) -> str:
        """The dimensions under an ellipsis line up from the right, and get letters that no user has."""
        return part.replace("...", "".join(chr(0x100 + back) for back in reversed(range(count))))

    labels = list(map(spelled, parts, dots))
    result = (
        result
        if arrow
        else "..." + "".join(sorted(each for each in set(given) if each.isalpha() and given.count(each) == 1))
    )
    result = spelled(result, max(dots))
    is_sound = (
        re.fullmatch(r"(?:[a-zA-Z,]|\.\.\.|->)*", config)
        and list(map(len, labels)) == ranks
        and len(parts) == len(ranks)
        and len(set(result) & set("".join(labels))) == len(result)
    )
    if not is_sound:
        raise op.error(
            f"has the equation '{config}', which does not fit its operands", "Give a letter to each dimension."
        )
    return [contracted(op, list(zip(op.operands, labels, strict=True)), result)]


def _convolution(op: TensorOp) -> list[Node]:
    t, numbers, element = op.t, op.numbers("Conv", "dimension_numbers"), _full_precision(op)
    image, kernel = map(t.reread, op.operands[:2])
    # Each in the order: batch or output features, features, and then the spatial dimensions.
    orders = [
        [numbers.input_batch_dimension, numbers.input_feature_dimension, *numbers.input_spatial_dimensions],
        [
            numbers.kernel_output_feature_dimension,
            numbers.kernel_input_feature_dimension,
            *numbers.kernel_spatial_dimensions,
        ],
        [numbers.output_batch_dimension, numbers.output_feature_dimension, *numbers.output_spatial_dimensions],
    ]

    def laid_out(side: int, index: Index) -> list[Int]:
        return [index[orders[side].index(at)] for at in range(len(index))]

    (batch, features, *space), (outputs, inputs, *window) = (
        [t.sizes(node)[at] for at in order] for node, order in zip((image, kernel), orders, strict=False)
    )
    feature_groups, batch_groups = op.value("feature_group_count"), op.value("batch_group_count")
    groups = feature_groups * batch_groups
    suits = [features.equals(inputs * feature_groups), (outputs % groups).equals(0), (batch % batch_groups).equals(0)]
    t.check(f"{op.name}: a kernel of shape %s does not suit %s", suits, t.sizes(kernel), t.sizes(image))
    given = [(at, side) for at in range(len(space)) for side in (0, 1)] if op.operands[2:] else []
    padding = [Int(t.host_values.size(op.operands[2], place)) for place in given]
    axes = axes_of(op, space, window, padding, "window_strides", "lhs_dilation", "rhs_dilation")
    flips = op.integers("window_reversal", [0] * len(space))

    def term(index: Index, number: Int) -> Value:
        sample, output, *position = (index[at] for at in orders[2])
        *offsets, feature = unflatten(number, [*window, inputs])
        is_inside, places = located(axes, position, offsets)
        group = output // (outputs // groups)
        sample += group * (batch // batch_groups) * (batch_groups > 1)
        taps = [
            size - 1 - offset if flip else offset for size, offset, flip in zip(window, offsets, flips, strict=True)
        ]

        def multiplied() -> Values:
            pixel = t.read(image, laid_out(0, [sample, feature + group * inputs * (feature_groups > 1), *places]))
            weight = t.read(kernel, laid_out(1, [output, feature, *taps]))
            return [times(t, element, *map(t.convert, (pixel, weight), op.elements, [element] * 2))]

        return _or_zero(t, is_inside, element, multiplied)

    sizes = laid_out(2, [batch // batch_groups, outputs, *(axis.positions for axis in axes)])
    return [t.converted(summed(t, element, sizes, product([*window, inputs]), term), element, op.results[0].element)]


def _or_zero(t: Tensors, condition: Bit, element: str, then: Callable[[], Values]) -> Value:
    return choose(condition, [ELEMENTS[element].signless], then, lambda: [t.number(0, element)])[0]


LOWERINGS: dict[str, Lowering] = {
    "convolution": _convolution,
    "dot": _dot,
    "dot_general": _dot_general,
    "dynamic_conv": _convolution,
    "einsum": _einsum,
    "unary_einsum": _einsum,
}
