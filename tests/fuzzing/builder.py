"""A program under construction: it appends statements, infers their types and keeps float arithmetic exact."""

import contextlib
import math
import re
from random import Random

import numpy as np

from tests.fuzzing import arrays
from tests.fuzzing.program import (
    BOOLEANS,
    DTYPES,
    FLOATS,
    INTEGERS,
    UNSIGNED,
    Statement,
    Value,
    define,
    function_source,
    jax,
    listed,
    names_in,
)
from tests.fuzzing.ranges import Range

MOST_RANK = 4
_SMALL_SIZES = (1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9, 13, 16, 17, 33)
_SIZE_FUNCTIONS = {"floordiv": lambda a, b: a // b, "mod": lambda a, b: a % b, "max": max, "min": min}


class Unsuitable(Exception):
    """The op that was drawn does not apply to its operands, so the generator draws another."""


def require(condition):
    if not condition:
        raise Unsuitable


class Builder:
    def __init__(self, seed):
        self.random = Random(seed)
        self.is_symbolic = self.chance(0.2)
        # Each symbol multiplies the number of kernels that the compiler makes, and so the time that it takes.
        self._most_symbols = self.choice(1, 1, 1, 2, 2, 2, 2, 4)
        self.has_empty_sizes = self.chance(0.15)
        self.has_nans = self.chance(0.25)
        self.most_elements = 6000
        self.depth = 0
        self.statements = []
        # These are the values that the next statement may read, oldest first.
        self.values = []
        # A program is called once or twice. These hold each input's array and each symbol's value for each call.
        self.inputs = {}
        self._symbols = [{} for _ in range(2 if self.is_symbolic else 1)]
        self._scope = jax.export.SymbolicScope()
        self._named = {}

    def chance(self, probability):
        return self.random.random() < probability

    def choice(self, *options):
        return self.random.choice(options)

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def axis(self, x):
        require(x.rank)
        return self.random.randrange(x.rank)

    def some(self, items, probability=0.5):
        return tuple(item for item in items if self.chance(probability))

    def dtype(self, among=DTYPES):
        """Draw an element type, with the ones that real programs use most drawn most often."""
        return self.choice(*among, *(each for each in ("float32", "int32") * 3 if each in among))

    def small_size(self):
        return 0 if self.has_empty_sizes and self.chance(0.2) else self.choice(*_SMALL_SIZES)

    def input_size(self, size=None):
        """A size for a new input, which in a symbolic program is often a new symbol."""
        size = self.small_size() if size is None else size
        if not self.is_symbolic or len(self._symbols[0]) >= self._most_symbols or self.chance(0.3):
            return size
        sizes = self.shuffled([size, self.choice(self.small_size(), self.small_size(), size + 1)])
        symbol = f"n{len(self._symbols[0])}"
        # JAX's symbols are at least 1, so a size that may be 0 is one less than its symbol.
        offset = int(0 in sizes)
        for symbols, each in zip(self._symbols, sizes, strict=True):
            symbols[symbol] = each + offset
        return f"{symbol} - 1" if offset else symbol

    def _sizes(self, size):
        return [size if isinstance(size, int) else eval(size, _SIZE_FUNCTIONS | each) for each in self._symbols]

    def least(self, *sizes):
        """The smallest product of these sizes in any call."""
        return min(map(math.prod, zip(*map(self._sizes, (1, *sizes)), strict=True)))

    def most(self, *sizes):
        return max(map(math.prod, zip(*map(self._sizes, (1, *sizes)), strict=True)))

    def declare(self, shape, dtype, within=Range(), tolerance=0, prefix="v"):  # noqa: B008
        """A new name for a tensor, which no statement defines yet."""
        require(len(shape) <= MOST_RANK + 1 and self.most(*shape) <= self.most_elements)
        require(all(self.least(size) >= 0 for size in shape))
        name = f"{prefix}{len(self._named)}"
        self._named[name] = Value(name, tuple(shape), dtype, within if dtype in FLOATS else Range(), tolerance)
        return self._named[name]

    def input(self, shape, dtype, index_into=None):
        within = Range(*self.choice((4, 1), (4, 0.25), (8, 1), (8, 0.5), (100, 1)))
        value = self.declare(shape, dtype, within, prefix="x")
        rng = np.random.default_rng(self.random.getrandbits(64))

        def array(call):
            sizes = tuple(self._sizes(size)[call] for size in shape)
            if index_into is not None:
                return arrays.indices(rng, sizes, dtype, self._sizes(index_into)[call])
            if dtype in FLOATS:
                return arrays.floats(rng, sizes, dtype, within, self.has_nans)
            return arrays.booleans(rng, sizes) if dtype in BOOLEANS else arrays.integers(rng, sizes, dtype)

        self.inputs[value] = [array(call) for call in range(len(self._symbols))]
        self.values.append(value)
        return value

    def emit(self, expression, within=Range(), tolerance=0, like=None):  # noqa: B008
        """Append an assignment. Where the result has the shape and type of `like`, JAX need not be asked for them."""
        if like is None:
            return self.emit_several(f"({expression},)", [within], tolerance, written=expression)[0]
        return self._assign([self.declare(like.shape, like.dtype, within, tolerance)], expression)[0]

    def emit_several(self, expression, ranges, tolerance=0, written=None):
        operands = [self._named[name] for name in sorted(names_in(expression))]
        function = define(function_source("infer", operands, [], expression))
        try:
            with jax.enable_x64():
                types = jax.eval_shape(function, *(each.spec(self._scope) for each in operands))
        except jax.errors.InconclusiveDimensionOperation:
            raise Unsuitable from None
        results = [
            self.declare([_plain(size) for size in type_.shape], type_.dtype.name, within, tolerance)
            for type_, within in zip(types, ranges, strict=True)
        ]
        return self._assign(results, written or expression, unpack=not written)

    def emit_with_bodies(self, definitions, expression, results):
        """Append an assignment to values that are declared already, from an expression that gives a tuple."""
        return self._assign(results, expression, definitions, unpack=True)

    def _assign(self, results, expression, definitions=(), unpack=False):
        targets = f"[{listed(results)}]" if unpack else listed(results)
        self.statements.append(Statement(tuple(results), "\n".join([*definitions, f"{targets} = {expression}"])))
        self.values += [each for each in results if not each.tolerance]
        return results

    @contextlib.contextmanager
    def attempt(self):
        """Undo whatever the block added if it turns out to be unsuitable."""
        before = list(self.statements), list(self.values), dict(self.inputs)
        try:
            yield
        except Unsuitable:
            self.statements, self.values, self.inputs = before

    @contextlib.contextmanager
    def body(self, parameters):
        """Collect the statements of a loop's body or a branch, whose values are out of reach afterwards."""
        outer = self.statements, self.values
        self.statements, self.values = [], [*self.values, *parameters]
        self.depth += 1
        try:
            yield
        finally:
            self.statements, self.values = outer
            self.depth -= 1

    def unread(self):
        """The results of the statements so far whose elements no later statement reads."""
        read, found = set(), []
        for statement in reversed(self.statements):
            found += [each for each in statement.results if each.name not in read]
            read |= names_in(re.sub(r"\w+\.shape", "", statement.source))
        return found[::-1]

    def literal(self, dtype, number=None):
        """The source of a scalar. A float is a whole number in `Range(3)`."""
        number = self.random.randint(0 if dtype in UNSIGNED + BOOLEANS else -3, 3) if number is None else number
        return f"np.array({number}, {dtype!r})"

    def convert(self, x, dtype):
        if x.dtype == dtype:
            return x
        source, within = x.name, x.range
        if dtype in FLOATS and x.dtype in INTEGERS:
            modulus = self.choice(5, 11, 101)
            source, within = f"lax.rem({x}, {self.literal(x.dtype, modulus)})", Range(modulus)
        elif dtype in FLOATS and not within.fits(dtype):
            # One rounding has one right answer. XLA would round twice on its way from f64 to a narrow type.
            (x,), within = self.exact([x], lambda each: each, "float32", largest=2**14)
            if within.step < 2**-14:
                x = self.narrow(x, 2**14)
            source, within = x.name, Range(2 ** math.ceil(math.log2(max(x.range.bound, 1))), x.range.step)
        return self.emit(f"{source}.astype({dtype!r})", within, like=Value("", x.shape, dtype))

    def narrow(self, x, bound):
        """Make a float's elements whole numbers of at most this magnitude."""
        if x.dtype not in FLOATS or x.range <= Range(bound):
            return x
        source = f"lax.floor({x})" if x.range.step < 1 else x.name
        if x.range.bound > bound:
            source = f"lax.clamp({self.literal(x.dtype, -bound)}, {source}, {self.literal(x.dtype, bound)})"
        return self.emit(source, Range(min(x.range.rounded().bound, bound)), like=x)

    def exact(self, operands, range_of_result, dtype=None, largest=math.inf):
        """Narrow float operands just enough for an op not to round. Return them, and the result's range."""
        dtype = dtype or operands[0].dtype
        if dtype not in FLOATS:
            return operands, Range()

        def suffices(ranges):
            return (within := range_of_result(*ranges)).fits(dtype) and within.bound <= largest

        if not suffices(x.range for x in operands):
            bounds = (2**14, 2**10, 128, 32, 8, 4, 2, 1)
            enough = [b for b in bounds if suffices(Range(min(x.range.rounded().bound, b)) for x in operands)]
            require(enough)
            operands = [self.narrow(x, enough[0]) for x in operands]
        return operands, range_of_result(*(x.range for x in operands))

    def summable(self, x, terms):
        """Widen a narrow float that has too few digits for a sum of this many terms."""
        return self.convert(x, "float32") if x.dtype in ("float16", "bfloat16") and terms > 64 else x

    def finite(self, x):
        if not self.has_nans or x.dtype not in FLOATS:
            return x
        return self.emit(f"jnp.where(jnp.isfinite({x}), {x}, {self.literal(x.dtype, 0)})", x.range, like=x)


def _plain(size):
    return str(size) if jax.export.is_symbolic_dim(size) else int(size)
