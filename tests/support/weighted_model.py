"""A model whose layers all differ, with its weights in its source."""

import numpy as np

from tests.support import function


def layered_model(layers=3, *, first_width=32, seed=0, activations=None):
    """Layer N is on lines 2 + 3N to 4 + 3N: a weight, a matmul, and `activations[N]` or else `tanh`."""
    chance, lines, value = np.random.default_rng(seed), [], "%x0"
    types = [f"tensor<4x{first_width + at}xf32>" for at in range(layers + 1)]
    for at in range(layers):
        shape = (first_width + at, first_width + at + 1)
        values, weight = chance.standard_normal(shape, np.float32), "tensor<{}x{}xf32>".format(*shape)
        result = "%y0" if at == layers - 1 else f"%a{at}"
        lines += [
            f'%w{at} = stablehlo.constant dense<"0x{values.tobytes().hex()}"> : {weight}',
            f"%m{at} = stablehlo.dot {value}, %w{at} : ({types[at]}, {weight}) -> {types[at + 1]}",
            f"{result} = stablehlo.{(activations or {}).get(at, 'tanh')} %m{at} : {types[at + 1]}",
        ]
        value = result
    return function(types[:1], types[-1:], *lines)
