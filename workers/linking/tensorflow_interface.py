"""A kernel as TensorFlow's kernel generator writes one. `tensorflow.ll` translates between the two interfaces."""

import re
from pathlib import Path

from workers.compiler.frontend.parse.stage import parse
from workers.compiler.ir.contexts import front
from workers.compiler.ir.diagnostics import Diagnostic
from workers.compiler.ir.signature import find_entry, functions_in
from workers.linking.farm_interface import ELEMENT_BYTES
from workers.linking.parts import Parts, Variant
from workers.spec.options import Amount

_RUNTIME = Path(__file__).with_name("tensorflow.ll")
# What a host program does with each callback that TensorFlow has nothing for. On a CPU, only the last is missing.
_MISSING = {
    "farm_copy": "copies a buffer or uploads a constant",
    "farm_read": "reads a value back from the device",
    "farm_call": "makes a custom call",
}


def link_for_tensorflow(parts: Parts) -> tuple[str, dict[str, bytes]]:
    """The exported symbol, and the artifacts."""
    glue, first, signature = parts.glue, parts.variants[0], parts.signature
    if not re.fullmatch(r"[\w$.]+", signature["entry"], re.ASCII):
        raise Diagnostic(f"the entry's name, {signature['entry']!a}, cannot be part of a symbol", "Rename it.")
    _check_callbacks(parts)
    if any((each.entry, each.geometries) != (first.entry, first.geometries) for each in parts.variants):
        message = "these targets need different launches, and TensorFlow's runtime does not say which image it loads"
        raise Diagnostic(message, "Give them the same options, and `tile_sizes`.")

    symbol, count = f"_mlir_ciface_{signature['entry']}", len(signature["arguments"])
    sizes = [str(ELEMENT_BYTES[each["dtype"]]) for each in (*signature["arguments"], *signature["results"])]
    fields = [
        f"ptr @{first.entry}" if first.entry else "ptr null",
        parts.geometry_table(first),
        next(iter(parts.embedded.values()), "ptr null"),
        f"i64 {count}, i64 {len(signature['results'])}",
        glue.array("i64", sizes),
    ]
    glue.add(_RUNTIME.read_text("utf-8"))
    kernel = glue.constant(f"%Kernel {{ {', '.join(fields)} }}")

    # An object imports only what it calls, so a runtime with no JIT, or with no GPU, links the others.
    steps = [f"%arguments = alloca [{count + 1} x %Unranked]"]
    for number in range(count):
        steps += [
            f"%value{number} = load %Unranked, ptr %argument{number}",
            f"%slot{number} = getelementptr %Unranked, ptr %arguments, i64 {number}",
            f"store %Unranked %value{number}, ptr %slot{number}",
        ]
    if first.entry:
        launch = "@launch" if parts.containers else "null"
        steps.append(
            f"%is_too_large = call i1 @run({kernel}, ptr {launch}, ptr %results, ptr %context, ptr %arguments)"
        )
    if "mlir" in first.built.artifacts:
        steps += ["br i1 %is_too_large, label %jit, label %done", "done:", "ret void", "jit:"] * bool(first.entry)
        steps += _jit_steps(parts, first, count)
    parameters = "".join(f", ptr %argument{number}" for number in range(count))
    glue.add(f'define void @"{symbol}"(ptr %results, ptr %context{parameters}) nounwind {{')
    glue.add("\n".join([*steps, "ret void", "}"]))
    return symbol, {"object": parts.object_exporting(symbol)}


def _check_callbacks(parts: Parts) -> None:
    for host in parts.hosts.values():
        for function in host.module.functions:
            if function.name in _MISSING:
                message = f"this program {_MISSING[function.name]}, and TensorFlow's runtime has no callback for that"
                raise Diagnostic(message, "Compute every result, from arguments and splat constants alone.")


def _jit_steps(parts: Parts, variant: Variant, count: int) -> list[str]:
    glue, options = parts.glue, variant.options
    widest = max((ELEMENT_BYTES[each["dtype"]] for each in parts.signature["results"]), default=1)

    def amounts(given: tuple[Amount, ...]) -> str:
        numbers = [each if isinstance(each, int) else max(int(each[:-1]) // widest, 1) for each in given]
        return f"i64 {len(numbers)}, {glue.array('i64', list(map(str, numbers)))}"

    rank = [f"i64 {options.max_supported_rank}"] * (parts.link.interface == "tensorflow-max-rank")
    # Today's runtime has no parameter for the last, and ignores it.
    flags = (options.enable_ftz, options.index_64bit or options.widens_on(variant.target), bool(variant.target.cpu))
    arguments = [
        "ptr %context",
        glue.text(_as_main(parts.source, options.entry)),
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


def _as_main(source: bytes, entry_name: str | None) -> str:
    """TensorFlow's JIT calls the function of that name."""
    module = parse(source)
    entry = find_entry(functions := functions_in(module), entry_name)
    if functions.get("main", entry) != entry:
        raise Diagnostic("TensorFlow's JIT runs `main`, which is not the entry", "Rename it.", entry.location)
    entry.attributes["sym_name"] = front.string("main")
    for mark in ("tf_entry", "llvm.emit_c_interface"):
        entry.attributes[mark] = front.attribute("unit")
    return str(module)
