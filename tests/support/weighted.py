"""A model of several kernels with three weights, whose results are exact in any order of summation."""

import numpy as np

from tests.support import function

X = (np.arange(64, dtype=np.float32) % 5).reshape(2, 32)


def constant(name, values):
    type_ = "tensor<{}xf32>".format("x".join(map(str, values.shape)))
    return f'{name} = stablehlo.constant dense<"0x{values.tobytes().hex()}"> : {type_}'


def weights_of(seed=0, width=32):
    """The seed changes only the last. A width of 512 makes the matrices large enough to be mapped."""
    first, bias, last = (np.arange(count, dtype=np.float32) % 7 - 3 for count in (32 * width, width, width * 33))
    return first.reshape(32, width), bias, np.roll(last, seed).reshape(width, 33)


def model(seed=0, width=32):
    first, bias, last = weights_of(seed, width)
    x, hidden, y = "tensor<2x32xf32>", f"tensor<2x{width}xf32>", "tensor<2x33xf32>"
    return function(
        [x],
        ["tensor<2xf32>"],
        *(constant("%first", first), constant("%bias", bias), constant("%last", last)),
        f"%a = stablehlo.dot %x0, %first : ({x}, tensor<32x{width}xf32>) -> {hidden}",
        f"%b = stablehlo.broadcast_in_dim %bias, dims = [1] : (tensor<{width}xf32>) -> {hidden}",
        f"%c = stablehlo.maximum %a, %b : {hidden}",
        f"%d = stablehlo.dot %c, %last : ({hidden}, tensor<{width}x33xf32>) -> {y}",
        f"%e = stablehlo.slice %d [0:2, 0:3] : ({y}) -> tensor<2x3xf32>",
        "%zero = stablehlo.constant dense<0.0> : tensor<f32>",
        "%y0 = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1]",
        "  : (tensor<2x3xf32>, tensor<f32>) -> tensor<2xf32>",
    )


def expected(seed=0, width=32):
    first, bias, last = weights_of(seed, width)
    return (np.maximum(X @ first, bias) @ last)[:, :3].sum(1)
