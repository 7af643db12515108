"""Counts the main loops of convolutions for GPUs, with the static yardstick's decoder. It needs no GPU."""

import os
import tempfile

from benchmarks.yardstick import compiling
from benchmarks.yardstick.cases import TARGETS
from benchmarks.yardstick.report import measure
from tests.support import function, one_op

LAYOUTS = "[b, 0, 1, f]x[o, 0, 1, i]->[b, 0, 1, f]"


def convolution(shapes: str, padding: int, stride: int = 1) -> str:
    """`shapes` has those of the image, the filter and the result."""
    image, filter_, result = (f"tensor<{each}xf16>" for each in shapes.split())
    window = f"window = {{stride = {[stride] * 2}, pad = {[[padding] * 2] * 2}}}"
    attributes = f"dim_numbers = {LAYOUTS}, {window} {{batch_group_count = 1, feature_group_count = 1}}"
    line = f"%y0 = stablehlo.convolution(%x0, %x1) {attributes} : ({image}, {filter_}) -> {result}"
    return function([image, filter_], [result], line)


def cases() -> dict[str, str]:
    operands, result = ["tensor<50176x1152xf16>", "tensor<1152x128xf16>"], "tensor<50176x128xf16>"
    return {
        "3 by 3 on 128 features": convolution("64x28x28x128 128x3x3x128 64x28x28x128", 1),
        "a matmul of that size": one_op("stablehlo.dot", operands, result),
        "7 by 7 on 3 features": convolution("64x224x224x3 64x7x7x3 64x112x112x64", 3, stride=2),
    }


def main() -> None:
    print(
        f"{'':24}{'':8}{'per matrix instruction':>24}{'registers':>11}{'spilled':>9}{'conflicts':>11}{'launches':>10}"
    )
    with tempfile.TemporaryDirectory() as home:
        os.environ["FARM_HOME"] = home
        for name, source in cases().items():
            for target in TARGETS:
                measured = measure(kernels := compiling.farm_kernels(source, target), target)
                assert measured is not None
                code, ratio = measured.kernel.function, measured.loop.instructions / measured.loop.matrix_instructions
                figures = (
                    f"{ratio:24.2f}{code.registers:11}{code.spill_bytes:9}{measured.conflicts:>11}{len(kernels):10}"
                )
                print(f"{name:24}{target:8}{figures}")


if __name__ == "__main__":
    main()
