"""Links a kernel as TensorFlow's kernel generator would. docs/inputs/tensorflow.md describes the object.

The object exports `_mlir_ciface_NAME`, which is written here. That calls `tensorflow.ll`, which runs our host code on
TensorFlow's callbacks, or else hands the source to TensorFlow's JIT.

There is one entry, so the first target stands for all. `Link` allows several only if their images share a container,
and this refuses those that differ in their host code or their launches.
"""

import re
from pathlib import Path

from workers.compiler.frontend.constant_values import constant_in
from workers.compiler.frontend.parse.stage import parse
from workers.compiler.host.support import expand
from workers.compiler.ir.c_structs import Field, Struct
from workers.compiler.ir.contexts import front
from workers.compiler.ir.core import Op, walk
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.marks import WEIGHT
from workers.compiler.ir.signature import find_entry, functions_in
from workers.linking.farm_interface import ELEMENT_BYTES
from workers.linking.objects import Linked
from workers.linking.parts import Parts, Variant
from workers.spec.options import Amount
from workers.spec.weights import table_of

_RUNTIME = Path(__file__).with_name("tensorflow.ll")
# This is what tensorflow.ll is told of the kernel.
_KERNEL = Struct(
    "Kernel",
    Field("FarmEntry *entry"),
    Field("const FarmGeometry *geometries"),
    Field("const void *device_code"),
    Field("int64_t argument_count"),
    Field("int64_t result_count"),
    Field("const int64_t *element_bytes"),
    Field("const void *const *weights"),
)
# On a GPU, TensorFlow has no callback for these functions of the support library. Each has its purpose here, for the
# message. On a CPU only the custom call is missing, and a program that makes one fails when it runs.
_NO_CALLBACK = {
    "farm_copy": "copies a buffer or uploads a constant",
    "farm_weight": "needs weights on the device",
    "farm_read": "reads a value back from the device",
    "farm_call": "makes a custom call",
}


def link_for_tensorflow(parts: Parts) -> Linked:
    """Return the object, or raise Diagnostic for a program that TensorFlow's runtime cannot run."""
    glue, first, signature = parts.glue, parts.variants[0], parts.signature
    if not re.fullmatch(r"[\w$.]+", signature["entry"], re.ASCII):
        raise Diagnostic(f"the entry's name, {signature['entry']!a}, cannot be part of a symbol", "Rename it.")
    _check_callbacks(parts)
    _check_weights(parts)
    if most := max((size for each in parts.variants for size in each.dynamic_shared_memory), default=0):
        message = f"a launch needs {most:,} bytes of dynamic shared memory, and TensorFlow's runtime cannot ask for any"
        raise Diagnostic(message, "Set the option `plain_launches`, or link for farm.h.")
    if any((each.entry_symbol, each.geometries) != (first.entry_symbol, first.geometries) for each in parts.variants):
        message = "these targets need different launches, and TensorFlow's runtime does not say which image it loads"
        raise Diagnostic(message, "Give them the same options, with `plain_launches` and `tile_sizes`.")

    symbol, count = f"_mlir_ciface_{signature['entry']}", len(signature["arguments"])
    sizes = [ELEMENT_BYTES[each["dtype"]] for each in (*signature["arguments"], *signature["results"])]
    record = _KERNEL.llvm_constant(
        entry=f"@{first.entry_symbol}" if first.entry_symbol else "null",
        geometries=parts.geometry_table(first),
        device_code=next(iter(parts.embedded.values()), "null"),
        argument_count=count,
        result_count=len(signature["results"]),
        element_bytes=glue.array("i64", sizes),
        weights=glue.array("ptr", [parts.weight_constant(weight) for weight in parts.weights]),
    )
    glue.add(expand(_RUNTIME.read_text("utf-8"), [_KERNEL]))
    kernel = glue.constant(f"%Kernel {record}")

    steps = _entry_steps(parts, first, kernel, count)
    parameters = "".join(f", ptr %argument{number}" for number in range(count))
    glue.add(f'define void @"{symbol}"(ptr %results, ptr %context{parameters}) nounwind {{')
    glue.add("\n".join([*steps, "ret void", "}"]))
    return Linked(symbol, {"object": parts.object_exporting(symbol)})


def _entry_steps(parts: Parts, variant: Variant, kernel: str, count: int) -> list[str]:
    """Return the instructions of the exported function, which has `count` arguments. `kernel` names its %Kernel.

    They run the compiled code, or the JIT if there is none. A variant with both uses the JIT for tensors that are too
    large. An object imports only what it calls, so a TensorFlow with no JIT, or no GPU, can link those that need none.
    """
    steps = [f"%arguments = alloca [{count + 1} x %Unranked]"]
    for number in range(count):
        steps += [
            f"%value{number} = load %Unranked, ptr %argument{number}",
            f"%slot{number} = getelementptr %Unranked, ptr %arguments, i64 {number}",
            f"store %Unranked %value{number}, ptr %slot{number}",
        ]
    if variant.entry_symbol:
        launch = "@launch" if parts.containers else "null"
        steps.append(
            f"%is_too_large = call i1 @run(ptr {kernel}, ptr {launch}, ptr %results, ptr %context, ptr %arguments)"
        )
    if "mlir" in variant.built.artifacts:
        if variant.entry_symbol:
            steps += ["br i1 %is_too_large, label %jit, label %done", "done:", "ret void", "jit:"]
        steps += _jit_steps(parts, variant, count)
    return steps


def _check_callbacks(parts: Parts) -> None:
    """Refuse GPU host code that needs a missing callback. Its module declares only the functions that it calls."""
    for host in parts.gpu_host_code.values():
        for function in host.module.functions:
            if function.name in _NO_CALLBACK:
                purpose = _NO_CALLBACK[function.name]
                message = f"this program {purpose}, and TensorFlow's runtime has no callback for that"
                raise Diagnostic(message, "Compute every result, from arguments and splat constants alone.")


def _check_weights(parts: Parts) -> None:
    """Refuse weights that the object cannot hold, since TensorFlow has no step at which files could be loaded."""
    if parts.weights and not parts.weight_data:
        size, limit = sum({each.digest: each.size for each in parts.weights}.values()), parts.link.max_embedded_bytes
        message = f"the weights have {size:,} bytes, and an object for TensorFlow holds at most {limit >> 20} MiB"
        raise Diagnostic(message, "Pass them as arguments, or link the model for farm.h instead.")


def _jit_steps(parts: Parts, variant: Variant, count: int) -> list[str]:
    """Return the instructions that have TensorFlow's JIT compile the source, and run it on the `count` arguments."""
    glue, options = parts.glue, variant.options
    widest = max((ELEMENT_BYTES[each["dtype"]] for each in parts.signature["results"]), default=1)

    def amounts(given: tuple[Amount, ...]) -> str:
        """Return a length and an array of element counts. An amount such as `16B` is in bytes, of the widest result."""
        numbers = [each if isinstance(each, int) else max(int(each[:-1]) // widest, 1) for each in given]
        return f"i64 {len(numbers)}, ptr {glue.array('i64', numbers)}"

    # Only TensorFlow's older releases take this argument.
    rank = [f"i64 {options.max_supported_rank}"] if parts.link.interface == "tensorflow-max-rank" else []
    # The last flag asks for CPU code. TensorFlow's latest runtime has no parameter for it, and so ignores it.
    flags = (options.enable_ftz, options.index_64bit or options.widens_on(variant.target), bool(variant.target.cpu))
    arguments = [
        "ptr %context",
        f"ptr {glue.text(_as_main(parts, options.entry))}",
        amounts(options.tile_sizes),
        amounts(options.unroll_factors),
        *rank,
        *(f"i1 zeroext {str(flag).lower()}" for flag in flags),
    ]
    types = ["ptr, ptr, i64, ptr, i64, ptr", *["i64"] * len(rank), *["i1 zeroext"] * len(flags)]
    glue.add(f"declare ptr @_mlir_ciface_tf_jit_compile({', '.join(types)})")
    execution = f"ptr %context, ptr %callable, ptr %results, i64 {count}, ptr %arguments"
    return [
        f"%callable = call ptr @_mlir_ciface_tf_jit_compile({', '.join(arguments)})",
        f"call void @_mlir_ciface_tf_jit_execute({execution})",
    ]


def _as_main(parts: Parts, entry_name: str | None) -> str:
    """Return the source with its entry renamed `main`, which is the function that TensorFlow's JIT calls."""
    module = parse(parts.source)
    entry = find_entry(functions := functions_in(module), entry_name)
    if functions.get("main", entry) != entry:
        raise Diagnostic("TensorFlow's JIT runs `main`, which is not the entry", "Rename it.", entry.location)
    entry.attributes["sym_name"] = front.string("main")
    for mark in ("tf_entry", "llvm.emit_c_interface"):
        entry.attributes[mark] = front.attribute("unit")
    return _with_values(module, parts)


def _with_values(module: Op, parts: Parts) -> str:
    """Print the module with the values that are in the source's table, since TensorFlow's JIT gets only the text."""
    table, values = table_of(parts.source), dict[str, bytes]()
    for op in walk(module) if table else ():
        if op.name == WEIGHT:
            raise Diagnostic("TensorFlow's JIT cannot read a `farm.weight`", "Make it a constant.", op.location)
        if (constant := constant_in(op)) and constant.is_resource and not constant.data:
            tensor = table.get(constant.resource_name)
            if tensor and tensor.digest in parts.weight_data:
                values[constant.contents] = parts.weight_data[tensor.digest]

    def spelled(use: re.Match[str]) -> str:
        return f'dense<"0x{values[use[1]].hex().upper()}">' if use[1] in values else use[0]

    # The text is edited, and not the attributes, because the bindings cannot hold a complex constant.
    return re.sub(r'dense_resource<("[^"]*"|[^>]*)>', spelled, str(module))
