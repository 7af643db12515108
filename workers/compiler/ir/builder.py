"""A thin layer over MLIR's generic op builder, for both of the MLIR builds that the compiler loads."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workers.compiler.ir.core import POINTER, Attribute, Block, Location, Op, Region, Type, Value, body_of, ops_in, walk

_INTEGER_PREDICATES = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]


class Builder:
    """Creates ops by name. Types and attributes may be given as text, which is parsed once.

    The generated op classes would cost half a second of imports in every cold build, and differ between the builds.
    """

    def __init__(self, ir: Any, passmanager: Any, context: Any) -> None:
        self.ir = ir
        self.context = context
        self.location: Location = ir.Location.unknown(context)
        self._passmanager = passmanager
        self._point: Any = False
        self._types: dict[str, Type] = {}
        self._attributes: dict[str, Attribute] = {}
        self._pipelines: dict[str, Any] = {}

    def type(self, text: str | Type) -> Type:
        if not isinstance(text, str):
            return text
        if text not in self._types:
            self._types[text] = self.ir.Type.parse(text, self.context)
        return self._types[text]

    def attribute(self, text: str | int | Attribute) -> Attribute:
        if isinstance(text, int):
            text = f"{text} : i64"
        if not isinstance(text, str):
            return text
        if text not in self._attributes:
            self._attributes[text] = self.ir.Attribute.parse(text, self.context)
        return self._attributes[text]

    def string(self, text: str | bytes) -> Attribute:
        attribute: Attribute = self.ir.StringAttr.get(text, self.context)
        return attribute

    def op(
        self,
        name: str,
        operands: Sequence[Value] = (),
        results: Sequence[str | Type] = (),
        /,
        regions: Any = 0,
        successors: Any = None,
        **attributes: Any,
    ) -> Op:
        """Create an op at the insertion point. Each keyword but the two named ones is an attribute.

        `regions` is a count and `successors` a list of blocks. With those types mypy would refuse every `**attributes`.
        """
        op: Op = self.ir.Operation.create(
            name,
            list(map(self.type, results)),
            list(operands),
            {key: self.attribute(value) for key, value in attributes.items()} if attributes else None,
            successors,
            regions,
            self.location,
            self._point,
        )
        return op

    def value(
        self, name: str, operands: Sequence[Value], result: str | Type | None = None, /, **attributes: Any
    ) -> Value:
        """The result of a new op. Its type defaults to the last operand's."""
        return self.op(name, operands, [operands[-1].type if result is None else result], **attributes).results[0]

    def clone(self, op: Op) -> Op:
        return op.operation.clone(self._point).operation

    def clone_block(self, block: Block, values: dict[Value, Value]) -> list[Value]:
        """Copy a block's ops to the insertion point, and give what its terminator yields.

        `values` says what stands for each argument and captured value. An op whose result it already holds is skipped.
        """
        *ops, terminator = ops_in(block)
        for op in ops:
            if len(op.results) and op.results[0] in values:
                continue
            copy = self.clone(op)
            for inner in (copy, *walk(copy)):
                for position, operand in enumerate(inner.operands):
                    if operand in values:
                        inner.operands[position] = values[operand]
            values.update(zip(op.results, copy.results, strict=True))
        return [values[operand] for operand in terminator.operands]

    def literal(self, text: str) -> Value:
        """An `arith.constant` from its text. jaxlib's bindings cannot hold a dense complex attribute by itself."""
        return self.clone(self.parse(f"arith.constant {text}")).results[0]

    @contextlib.contextmanager
    def at(self, place: Block | Op) -> Iterator[None]:
        """Insert at the end of a block, or before an op."""
        outer, self._point = self._point, self.ir.InsertionPoint(place)
        try:
            yield
        finally:
            self._point = outer

    @contextlib.contextmanager
    def located(self, location: Location) -> Iterator[None]:
        outer, self.location = self.location, location
        try:
            yield
        finally:
            self.location = outer

    def block(self, region: Region, arguments: Sequence[str | Type] = ()) -> Block:
        types = [self.type(argument) for argument in arguments]
        block: Block = self.ir.Block.create_at_start(region, types, [self.location] * len(types))
        return block

    def parse(self, text: str) -> Op:
        """Parse one op, such as a module. It belongs to no block."""
        op: Op = self.ir.Operation.parse(text, context=self.context).operation
        return op

    def module(self) -> Op:
        return self.parse("module {}")

    def copy_of(self, module: Op) -> Op:
        """A stage's input may be shared between targets, so a stage that rewrites it works on a copy."""
        return module.clone(False).operation

    def function_type(self, inputs: Sequence[str | Type], results: Sequence[str | Type]) -> Attribute:
        signature = self.ir.FunctionType.get([*map(self.type, inputs)], [*map(self.type, results)], self.context)
        attribute: Attribute = self.ir.TypeAttr.get(signature, self.context)
        return attribute

    def function(self, name: str, inputs: Sequence[str | Type], *, public: bool = False) -> Op:
        """A function with an empty body. `finish` gives it its results."""
        visibility = {} if public else {"sym_visibility": '"private"'}
        signature = self.function_type(inputs, [])
        function = self.op("func.func", regions=1, sym_name=self.string(name), function_type=signature, **visibility)
        self.block(function.regions[0], inputs)
        return function

    def finish(self, function: Op, results: Sequence[Value] = ()) -> None:
        with self.at(body_of(function)):
            self.op("func.return", results)
        inputs = [argument.type for argument in body_of(function).arguments]
        function.attributes["function_type"] = self.function_type(inputs, [result.type for result in results])

    def declare(self, name: str, inputs: Sequence[str | Type], results: Sequence[str | Type] = ()) -> None:
        signature = self.function_type(inputs, results)
        self.op("func.func", regions=1, sym_name=self.string(name), function_type=signature, sym_visibility='"private"')

    def call(self, name: str, arguments: Sequence[Value], results: Sequence[str | Type] = ()) -> Op:
        return self.op("func.call", arguments, results, callee=f"@{name}")

    def constant(self, number: int, type_: str | Type = "i64") -> Value:
        return self.value("arith.constant", [], type_, value=f"{number} : {type_}")

    def number(self, text: str, type_: str) -> Value:
        """A constant, from the way that a dense attribute spells an element."""
        if type_.startswith("complex"):
            parts = ", ".join(f"{part} : {type_[8:-1]}" for part in text.strip("()").split(","))
            return self.value("complex.constant", [], type_, value=f"[{parts}]")
        return self.value("arith.constant", [], type_, value=text if text in ("true", "false") else f"{text} : {type_}")

    def compare(self, predicate: str, left: Value, right: Value | int) -> Value:
        right = self.constant(right, left.type) if isinstance(right, int) else right
        return self.value("arith.cmpi", [left, right], "i1", predicate=_INTEGER_PREDICATES.index(predicate))

    def resize(self, value: Value, type_: str | Type) -> Value:
        """An integer or index as another such type, read as unsigned."""
        have, want = str(value.type), str(type_)
        if have == want:
            return value
        if "index" in (have, want):
            return self.value("arith.index_castui", [value], type_)
        return self.value("arith.extui" if int(have[1:]) < int(want[1:]) else "arith.trunci", [value], type_)

    def offset(self, pointer: Value, index: Value | int, element: str = "i64") -> Value:
        operands, position = ([pointer], index) if isinstance(index, int) else ([pointer, index], -(2**31))
        indices = f"array<i32: {position}>"
        return self.value("llvm.getelementptr", operands, pointer.type, rawConstantIndices=indices, elem_type=element)

    def load_word(self, pointer: Value, index: int, type_: str | Type = "i64") -> Value:
        return self.value("llvm.load", [self.offset(pointer, index)], type_)

    def store_word(self, pointer: Value, index: int, value: Value) -> None:
        self.op("llvm.store", [value, self.offset(pointer, index)])

    def stack_words(self, count: int) -> Value:
        return self.value("llvm.alloca", [self.constant(count)], POINTER, elem_type="i64")

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] | None = None,
        results: Sequence[str | Type] = (),
    ) -> list[Value]:
        branch = self.op("scf.if", [condition], results, regions=2)
        for region, build in zip(branch.regions, (then, otherwise), strict=True):
            if build:
                with self.at(self.block(region)):
                    self.op("scf.yield", build() or ())
        return list(branch.results)

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value, step: Value, **attributes: Any) -> Iterator[Value]:
        """A loop over unsigned bounds. Yields its counter."""
        loop = self.op("scf.for", [start, stop, step], regions=1, unsignedCmp="unit", **attributes)
        body = self.block(loop.regions[0], [start.type])
        with self.at(body):
            yield body.arguments[0]
            self.op("scf.yield")

    def run(self, module: Op, *passes: str) -> None:
        """On a module, or on one function."""
        pipeline = f"{module.name}({','.join(passes)})"
        if pipeline not in self._pipelines:
            manager = self._passmanager.PassManager.parse(pipeline, self.context)
            manager.enable_verifier(False)
            self._pipelines[pipeline] = manager
        # Once before the passes catches this compiler's own mistakes; after each pass would double their cost.
        module.verify()
        self._pipelines[pipeline].run(module)
