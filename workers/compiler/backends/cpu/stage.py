"""The cpu stage: each kernel becomes a function of tiled vector loops, which threads share if it is large."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.compiler.backends.amend import annotate_buffers
from workers.compiler.backends.cpu.approximations import approximate
from workers.compiler.backends.cpu.bfloat16 import keep_as_bits
from workers.compiler.ir.contexts import back, to_llvm_ir
from workers.compiler.ir.core import POINTER, Op, Value, body_of, definitions_in, symbol_of
from workers.compiler.ir.cpu_lowering import IN_LIBM, TO_LLVM, call_libm, flush_subnormals
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.kernels.kernel import Kernel
from workers.compiler.memory.stage import Loops
from workers.compiler.schedules.cpu.matmul import product_units
from workers.compiler.schedules.cpu.settings import CpuSettings
from workers.compiler.schedules.cpu.tiles import Tiler, Units
from workers.compiler.schedules.cpu.transpose import transposed_units
from workers.compiler.schedules.cpu.vectorizer import CpuWidener
from workers.compiler.schedules.gpu.iteration import parameter_types
from workers.compiler.schedules.vectorize.loops import Num, Strips, product
from workers.compiler.schedules.vectorize.nest import Body, Nest, turned_inputs
from workers.compiler.schedules.vectorize.reduction import Folding
from workers.compiler.schedules.vectorize.vectorizer import NotWidened
from workers.compiler.tools import llvm
from workers.compiler.tools.native import POOL

# In elements, or terms. Vector code for fewer would cost more to compile than it could ever save.
_FEW = 64
# In instructions on one element. A thread is given no less, which is some ten microseconds.
_SHARE = 2**19
_ACCESS_COST = 4
# Each takes up to 30 ms and some megabytes to compile, where a call to libm takes next to nothing.
_MOST_APPROXIMATED = 48


@dataclass(frozen=True)
class CpuCode:
    loops: Loops
    module: llvm.Module
    object_file: bytes

    def __str__(self) -> str:
        return str(self.module)


def to_cpu(loops: Loops, settings: CpuSettings) -> CpuCode:
    if any(kernel.given for kernel in loops.kernels):
        raise Diagnostic("a `gpu.func` cannot be built for a CPU", "Build it for a GPU, or run it on the target `sim`.")
    scalar = back.copy_of(loops.bodies)
    if settings.enable_ftz:
        flush_subnormals(scalar)
    functions = definitions_in(scalar, "func.func")
    # Whatever follows adds library calls only on paths that are seldom taken.
    bodies = {symbol_of(function): _prepared(function, settings) for function in functions}
    module = back.module()
    with back.at(body_of(module)):
        back.declare(POOL, [POINTER, POINTER, "i64", "i64"])
        for kernel in loops.kernels:
            _emit(kernel, *bodies[kernel.body], settings)
    call_libm(module)
    if "bf16" in str(scalar):
        keep_as_bits(module)
    back.run(module, *TO_LLVM)
    annotate_buffers(module, {f"{kernel.name}_units" for kernel in loops.kernels})
    code = llvm.parse(to_llvm_ir(module), settings.machine)
    llvm.optimize(code, settings.machine, {each.name for each in loops.kernels}, vectorize=settings.options.vectorize)
    return CpuCode(loops, code, llvm.emit_object(code, settings.machine))


def _prepared(function: Op, settings: CpuSettings) -> tuple[Body, bool]:
    """Also whether lanes would help. They do not where each would call libm by itself."""
    body = Body(function)
    left = [op for op in body.ops if op.name in IN_LIBM]
    if settings.options.approximate_math and not body.is_complex and len(left) <= _MOST_APPROXIMATED:
        left = [op for op in left if not approximate(op, settings.processor.scales)]
    if any(name in IN_LIBM for name in body.names):
        body = Body(function)
    return body, settings.options.vectorize and not (left or body.is_complex)


def _emit(kernel: Kernel, body: Body, may_be_wide: bool, settings: CpuSettings) -> None:
    types = parameter_types(kernel, POINTER, "i64")
    terms = body.most_terms if body.folds and kernel.form != "whole rows" else 1
    is_tiny = isinstance(kernel.count, int) and terms is not None and kernel.count * terms < _FEW
    is_wide = (
        may_be_wide and not is_tiny and all(access.element.lanes == 1 for access in (*kernel.inputs, *kernel.outputs))
    )

    def units_of(parameters: Sequence[Value]) -> tuple[Nest, Units]:
        nest = Nest(kernel, body, parameters)
        return nest, _schedule(Tiler(nest, settings, is_wide), is_wide)

    def over_range(*parameters: Value) -> None:
        units_of(parameters)[1].run_range(*(Num(back.resize(each, "index")) for each in parameters[-2:]))

    def from_record(record: Value, *bounds: Value) -> None:
        back.call(f"{kernel.name}_units", [*(back.load_word(record, *each) for each in enumerate(types)), *bounds])

    try:
        _define(f"{kernel.name}_units", [*types, "i64", "i64"], over_range)
    except NotWidened:
        is_wide = False
        _define(f"{kernel.name}_units", [*types, "i64", "i64"], over_range)
    _define(f"{kernel.name}_task", [POINTER, "i64", "i64"], from_record)

    def entry(*parameters: Value) -> None:
        nest, units = units_of(parameters)
        shares, count = _work(nest, is_wide) // _SHARE, units.count.typed("i64")

        def run() -> None:
            if not settings.options.multithread or (shares.known is not None and shares.known < 2):
                back.call(f"{kernel.name}_units", [*parameters, back.constant(0), count])
                return
            for number, parameter in enumerate(parameters):
                back.store_word(record, number, parameter)
            task = back.value("func.constant", [], f"({POINTER}, i64, i64) -> ()", value=f"@{kernel.name}_task")
            address = back.value("builtin.unrealized_conversion_cast", [task], POINTER)
            back.call(POOL, [address, record, count, shares.typed("i64")])

        record = back.stack_words(len(types))
        run()

    def unless_empty(*parameters: Value) -> None:
        count = Nest(kernel, body, parameters).size(kernel.count)
        back.branch(Num(0) < count, lambda: back.call(f"{kernel.name}_all", parameters).results)

    _define(f"{kernel.name}_all", types, entry)
    _define(kernel.name, types, unless_empty, public=True)


def _define(name: str, types: Sequence[str], build: Callable[..., None], *, public: bool = False) -> None:
    function = back.function(name, types, public=public)
    try:
        with back.at(body_of(function)):
            build(*body_of(function).arguments)
    except NotWidened:
        function.erase()
        raise
    back.finish(function)


def _schedule(tiler: Tiler, is_wide: bool) -> Units:
    nest, settings = tiler.nest, tiler.settings
    # Its own multiplications would not flush.
    if is_wide and nest.kernel.form == "product" and nest.body.folds and not settings.enable_ftz:
        return product_units(tiler)
    if tiler.width > 1 and settings.options.codegen_transpose and (turned := turned_inputs(nest.kernel, least=4)):
        return transposed_units(tiler, *turned)
    nest.merge_loops()
    return tiler.units()


def _work(nest: Nest, is_wide: bool) -> Num:
    kernel, body = nest.kernel, nest.body
    work = product(nest.extents)
    if body.folds and kernel.form != "whole rows":
        work *= nest.terms(CpuWidener(Folding(Strips(1))))
    if kernel.form == "product" and is_wide:
        return work
    cost = len(body.ops) + _ACCESS_COST * (len(body.element_sizes(kernel)) + len(kernel.outputs))
    return work * (cost if is_wide else 8 * max(cost, kernel.cost % 1000))
