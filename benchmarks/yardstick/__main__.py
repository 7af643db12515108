"""Compares the machine code and the compile times of our matmul and attention with Triton's. It needs no GPU."""

import argparse
import dataclasses
import os
import statistics
import sys
import tempfile

from benchmarks.measuring import CORES, verdict
from benchmarks.yardstick import compiling
from benchmarks.yardstick.cases import CASES, TARGETS, Case
from benchmarks.yardstick.report import check_bounds, measure, print_loop, print_table

ROUNDS = 5
LEAST_COMPILE_SPEED, MOST_LAUNCHES = 2, 8
LAYER = "layer"


def compare_code(label: str, case: Case, target: str, arguments: argparse.Namespace) -> list[bool]:
    kernels = compiling.farm_kernels(case.source, target)
    print(f"\n{label}")
    columns = {"farm": measure(kernels, target)}
    if not arguments.no_triton:
        peers = {"Triton": (peer := case.triton[target])}
        if "matrix_instr_nonkdim" in peer.options:
            peers["Triton, default MFMA"] = dataclasses.replace(
                peer, options={**peer.options, "matrix_instr_nonkdim": 0}
            )
        columns |= {name: measure([compiling.triton_kernel(each, target)], target) for name, each in peers.items()}
    if measured := {name: each for name, each in columns.items() if each}:
        print_table(measured)
    if arguments.print_loop:
        for name, each in measured.items():
            print_loop(name, each)
    if "farm" not in measured:
        return [verdict(label, "no loop of ours has a matrix instruction", False)]
    # The figures are of one kernel, so they would flatter a program that does a part of the work in others.
    is_whole = verdict(f"{label}, launches", str(len(kernels)), len(kernels) == 1)
    return [is_whole, *check_bounds(label, measured["farm"], None if arguments.no_triton else measured["Triton"])]


def compare_compile_times(label: str, case: Case, target: str) -> bool:
    # The farm has a compile process for each core, and each of them must have loaded the target's tools.
    for _ in range(CORES):
        compiling.farm_seconds(case.source, target)
    rounds = [
        (compiling.farm_seconds(case.source, target), compiling.triton_seconds(case.triton[target], target))
        for _ in range(ROUNDS)
    ]
    ours, tritons = map(statistics.median, zip(*rounds, strict=True))
    figure = f"{ours * 1e3:.0f} ms to Triton's {tritons * 1e3:.0f}, {tritons / ours:.2f} times as fast"
    return verdict(f"{label}, compile", figure, tritons / ours >= LEAST_COMPILE_SPEED)


def check_layer(target: str) -> bool:
    """Count the launches that a second layer adds to a transformer in f16."""
    from benchmarks.transformer import BATCH, HEAD, TOKENS, WIDTH, jax, layer_shapes, model

    def launches(layers: int) -> int:
        shapes = jax.ShapeDtypeStruct((BATCH, TOKENS, WIDTH), "float32"), [layer_shapes(WIDTH // HEAD)] * layers
        halves = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, "float16"), shapes)
        return compiling.count_launches(jax.jit(model).lower(*halves).as_text(), target)

    count = launches(2) - launches(1)
    return verdict(f"a transformer layer on {target}", f"{count} launches", count <= MOST_LAUNCHES)


def main() -> None:
    cases = (*CASES, LAYER)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yardstick", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these of: {', '.join((*cases, *TARGETS))}")
    parser.add_argument("--no-triton", action="store_true", help="measure only our code, and time nothing")
    parser.add_argument("--no-timing", action="store_true", help="do not time the compilers")
    parser.add_argument("--print-loop", action="store_true", help="list each main loop, and mark its bank conflicts")
    arguments = parser.parse_args()
    if strange := set(arguments.names) - {*cases, *TARGETS}:
        parser.error(f"no case or target is named {', '.join(sorted(strange))}")
    verdicts = []
    with tempfile.TemporaryDirectory() as home:
        # The timing empties the farm's cache, so no setting may point it at a real one.
        for name in [name for name in os.environ if name.startswith("FARM_")]:
            del os.environ[name]
        os.environ.update(FARM_HOME=home, TRITON_HOME=home, TRITON_DEFAULT_FP_FUSION="1")
        for name in [each for each in cases if each in arguments.names] or cases:
            for target in [each for each in TARGETS if each in arguments.names] or TARGETS:
                if name == LAYER:
                    verdicts.append(check_layer(target))
                    continue
                verdicts += compare_code(f"{name} on {target}", CASES[name], target, arguments)
                if not (arguments.no_timing or arguments.no_triton):
                    verdicts.append(compare_compile_times(f"{name} on {target}", CASES[name], target))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
