"""Counts a convolution's main loop for GPUs beside a matmul's, with the static yardstick's decoder. It needs no GPU."""

import os
import sys
import tempfile

from benchmarks.measuring import verdict
from benchmarks.yardstick import compiling
from benchmarks.yardstick.cases import TARGETS
from benchmarks.yardstick.report import measure
from tests.support import function, one_op

SAMPLES, SIDE, FEATURES = 64, 28, 128


def convolution() -> str:
    """Return one of ResNet-50's, whose window is 3 by 3."""
    image, filter_ = f"tensor<{SAMPLES}x{SIDE}x{SIDE}x{FEATURES}xf16>", f"tensor<{FEATURES}x3x3x{FEATURES}xf16>"
    line = (
        "%y0 = stablehlo.convolution(%x0, %x1) dim_numbers = [b, 0, 1, f]x[o, 0, 1, i]->[b, 0, 1, f], "
        "window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1, feature_group_count = 1} "
        f": ({image}, {filter_}) -> {image}"
    )
    return function([image, filter_], [image], line)


def matmul() -> str:
    """Return the matmul with the convolution's M, N and K."""
    m, n, k = SAMPLES * SIDE**2, FEATURES, 9 * FEATURES
    return one_op("stablehlo.dot", [f"tensor<{m}x{k}xf16>", f"tensor<{k}x{n}xf16>"], f"tensor<{m}x{n}xf16>")


def check(name: str, source: str, target: str) -> bool:
    measured = measure(kernels := compiling.farm_kernels(source, target), target)
    if measured is None:
        return verdict(f"{name} on {target}", "no loop has a matrix instruction", False)
    code, loop = measured.kernel.function, measured.loop
    figures = (
        f"{loop.instructions / loop.matrix_instructions:.2f} instructions for each matrix instruction, "
        f"{code.registers} registers, {code.spill_bytes} bytes spilled, {measured.conflicts} cycles of bank conflicts"
    )
    return verdict(
        f"{name} on {target}", figures, len(kernels) == 1 and not code.spill_bytes and measured.conflicts == "0"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        os.environ["FARM_HOME"] = home
        verdicts = [check(each.__name__, each(), target) for target in TARGETS for each in (convolution, matmul)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
