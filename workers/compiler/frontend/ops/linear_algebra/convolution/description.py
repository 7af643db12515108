"""A convolution's operands and geometry, in the one order of dimensions that every algorithm starts from."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from workers.compiler.frontend.graph.builder import GraphBuilder
from workers.compiler.frontend.graph.flow import if_else
from workers.compiler.frontend.graph.nodes import Node
from workers.compiler.frontend.ops.linear_algebra.matmul import Coordinates, Factor
from workers.compiler.frontend.ops.reductions.window_axes import WindowAxis
from workers.compiler.ir.core import Value
from workers.compiler.ir.elements import ELEMENTS
from workers.compiler.ir.integers import Bit, Index, Int, all_of

# These are the first two dimensions of the image. The filter has its outputs in place of the samples.
SAMPLE, FEATURE = 0, 1


@dataclass(frozen=True)
class Phases:
    """How the filter of a transposed convolution is cut up along each axis: see `phases.py`."""

    steps: Index
    windows: Index

    @property
    def are_equal(self) -> bool:
        return all((window % step).is_exactly(0) for window, step in zip(self.windows, self.steps, strict=True))

    def taps(self, phase: Index, offsets: Index) -> tuple[Bit, Index]:
        """Return whether the original filter has a tap for these offsets into a phase's filter, and where it is."""
        taps = [offset * step + (step - 1) - at for offset, step, at in zip(offsets, self.steps, phase, strict=True)]
        rows = zip(taps, self.windows, self.steps, strict=True)
        return all_of(tap < window for tap, window, step in rows if not (window % step).is_exactly(0)), taps


@dataclass(frozen=True)
class Convolution:
    """The image's dimensions are (sample, feature, *spatial), and the filter's are (output, feature, *offsets)."""

    graph: GraphBuilder
    image: Node
    filter: Node
    # These are the source's types of the image and of the filter, and the type of the sums.
    elements: Sequence[str]
    accumulator: str
    axes: Sequence[WindowAxis]
    # The group of an output chooses a range of the features or of the samples. At most one of these exceeds 1.
    feature_groups: int
    batch_groups: int
    # The type to which a GPU may round f32 operands, if any.
    rounding: str | None
    # The source's type of the result.
    result: str
    # If this is set, the groups are these phases. All of them read the whole image.
    phases: Phases | None = None

    @property
    def groups(self) -> int:
        return int(count(self.phases.steps)) if self.phases else self.feature_groups * self.batch_groups

    @property
    def sizes(self) -> dict[Hashable, Int]:
        """The size of each label. `sample`, `feature` and `output` count within one group."""
        (samples, *_), (outputs, features, *_) = map(self.graph.sizes, (self.image, self.filter))
        sizes: dict[Hashable, Int] = {"sample": samples // self.batch_groups, "feature": features}
        sizes |= {"group": Int(self.groups), "output": outputs // self.groups}
        for dim, axis in enumerate(self.axes):
            sizes |= {("position", dim): axis.count_positions(), ("offset", dim): axis.window}
        return sizes

    def zero_unless(self, condition: Bit, element: str, emit: Callable[[], Value]) -> Value:
        """Emit a branch that gives a value of type `element` where the condition holds, and 0 elsewhere."""
        return if_else(
            condition, [ELEMENTS[element].signless], lambda: [emit()], lambda: [self.graph.constant(0, element)]
        )[0]

    def labels(self, name: str) -> list[Hashable]:
        return [(name, dim) for dim in range(len(self.axes))]

    def pixel_index(self, sizes: Coordinates, at: Coordinates, spatial: Index) -> Index:
        # Multiplying by a false comparison drops the offset of the kind of group that is not in use.
        sample = at["sample"] + at["group"] * (sizes["sample"] * (self.batch_groups > 1))
        return [sample, at["feature"] + at["group"] * (sizes["feature"] * (self.feature_groups > 1)), *spatial]

    def filter_factor(self, sizes: Coordinates) -> Factor:
        offsets = self.labels("offset")

        def index_at(at: Coordinates) -> Index:
            return [at["output"] + at["group"] * sizes["output"], at["feature"], *(at[each] for each in offsets)]

        return Factor(self.filter, self.elements[1], ["output", "feature", *offsets], index_at)


def count(sizes: Iterable[Int]) -> float:
    """Multiply sizes at compile time. A dynamic one is taken to be infinite."""
    known = [size.known for size in sizes]
    return 0 if 0 in known else math.prod(math.inf if size is None else size for size in known)
