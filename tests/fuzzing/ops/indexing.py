"""Gathers and scatters, with windows, batch dimensions, repeated indices and indices out of range."""

from dataclasses import dataclass

import numpy as np

from tests.fuzzing.builder import MOST_RANK, require
from tests.fuzzing.operands import index_type, indices, shaped
from tests.fuzzing.ops.movement import window
from tests.fuzzing.ops.table import op
from tests.fuzzing.program import BOOLEANS, INTEGERS, Value, listed


@dataclass(frozen=True)
class _Slices:
    """The slices of an operand that a gather reads or a scatter writes."""

    indices: Value
    size_sources: list
    # This is the shape of the gather's result or the scatter's updates.
    shape: list
    # JAX's dimension numbers have their fields in the same order for both ops.
    numbers: str


def _slices(b, x, needs_wide_indices=False):
    require(x.rank and b.most(*x.shape) <= 100_000)
    filled = b.shuffled([axis for axis, size in enumerate(x.shape) if b.least(size)])
    indexed = filled[: b.choice(1, 1, 2, 3)]
    require(indexed)
    batched = tuple(sorted(b.some(filled[len(indexed) :], 0.3)))
    collapsed = tuple(sorted(b.some(indexed, 0.6)))
    sizes, sources = window(b, x)
    for axis in (*batched, *collapsed):
        sizes[axis] = sources[axis] = 1

    # Over 32 updates are sorted first, so some scatters have that many.
    counts = [(None, b.input_size(b.choice(None, None, None, 40, 70))) for _ in range(b.choice(0, 1, 1, 1, 2))]
    batch = b.shuffled(counts + [(axis, x.shape[axis]) for axis in batched])
    owners, shape = [axis for axis, _ in batch], [size for _, size in batch]
    dtype = index_type(b)
    if needs_wide_indices and max(map(b.most, x.shape)) > np.iinfo(dtype).max:
        dtype = "int32"
    starts = indices(b, (*shape, len(indexed)), x.shape[indexed[0]], dtype)
    offsets = [size for axis, size in enumerate(sizes) if axis not in (*batched, *collapsed)]
    require(len(shape) + len(offsets) <= MOST_RANK)
    places = sorted(b.random.sample(range(len(shape) + len(offsets)), len(offsets)))
    for place, size in zip(places, offsets, strict=True):
        shape.insert(place, size)
    numbers = tuple(places), collapsed, tuple(indexed), batched, tuple(map(owners.index, batched))
    return _Slices(starts, sources, shape, listed(numbers))


@op(5)
def gather(b, x):
    """Append a gather. With `promise_in_bounds` JAX adds no guard, so the op's own clamping is tested."""
    slices = _slices(b, x)
    mode = b.choice(*["mode='promise_in_bounds'"] * 3, "mode='fill', fill_value=0")
    numbers = f"lax.GatherDimensionNumbers({slices.numbers})"
    b.emit(f"lax.gather({x}, {slices.indices}, {numbers}, [{listed(slices.size_sources)}], {mode})", x.range)


@op(5)
def scatter(b, x):
    # XLA keeps a dimension's size in the type of the indices. If that overflows, it drops updates that are in range.
    slices = _slices(b, x, needs_wide_indices=True)
    updates = shaped(b, slices.shape, x.dtype)
    names = ["", "", "_max", "_min"] + ["_add", "_add", "_sub"] * (x.dtype not in BOOLEANS)
    name, within = b.choice(*names, *["_mul"] * (x.dtype in INTEGERS)), x.range | updates.range
    if name in ("_add", "_sub"):
        (x, updates), within = b.exact([x, updates], lambda p, q: p + q.summed(b.most(*slices.indices.shape[:-1])))
    numbers = f"lax.ScatterDimensionNumbers({slices.numbers})"
    mode = b.choice("drop", "drop", "drop", "clip")
    b.emit(f"lax.scatter{name}({x}, {slices.indices}, {updates}, {numbers}, mode={mode!r})", within)
