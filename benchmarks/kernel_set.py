"""Twelve kernels that stand for a model's work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tests.workers.compiler.xla import jax

# Each matrix has 256 MiB, far more than a GPU's caches.
GPU_SIDE, PRODUCT_SIDE = 8192, 1024


@dataclass(frozen=True)
class Kernel:
    # The formula takes the module `numpy` or `jax.numpy`, and then the arrays.
    formula: Callable[..., Any]
    ranks: tuple[int, ...] = (2,)

    def arrays(self, rows: int, columns: int) -> list[Any]:
        chance = np.random.default_rng(0)
        return [chance.standard_normal((rows, columns)[-rank:], np.float32) for rank in self.ranks]

    def jitted(self) -> Any:
        return jax.jit(lambda *arrays: self.formula(jax.numpy, *arrays))

    def source(self, rows: int, columns: int) -> str:
        specs = [jax.ShapeDtypeStruct((rows, columns)[-rank:], np.float32) for rank in self.ranks]
        return str(self.jitted().lower(*specs).as_text())


def gelu(xp: Any, x: Any) -> Any:
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def adam(xp: Any, weights: Any, gradient: Any, mean: Any, spread: Any) -> Any:
    mean, spread = 0.9 * mean + 0.1 * gradient, 0.999 * xp.abs(spread) + 0.001 * gradient * gradient
    return weights - 0.001 * mean / (xp.sqrt(spread) + 1e-8), mean, spread


def softmax(xp: Any, x: Any) -> Any:
    powers = xp.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(xp: Any, x: Any, scale: Any, shift: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred * (1 / xp.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)) * scale + shift


KERNELS = {
    "add": Kernel(lambda xp, x, y: x + y, (2, 2)),
    "broadcast_add": Kernel(lambda xp, x, y: x + y, (2, 1)),
    "tanh": Kernel(lambda xp, x: xp.tanh(x)),
    "gelu": Kernel(gelu),
    "adam": Kernel(adam, (2, 2, 2, 2)),
    "row_sum": Kernel(lambda xp, x: x.sum(1)),
    "column_sum": Kernel(lambda xp, x: x.sum(0)),
    "full_sum": Kernel(lambda xp, x: x.sum()),
    "transpose": Kernel(lambda xp, x: x.T.copy()),
    "softmax": Kernel(softmax),
    "layer_norm": Kernel(layer_norm, (2, 1, 1)),
    "matmul": Kernel(lambda xp, x, y: x @ y, (2, 2)),
}


def gpu_source(name: str) -> str:
    side = PRODUCT_SIDE if name == "matmul" else GPU_SIDE
    return KERNELS[name].source(side, side)
