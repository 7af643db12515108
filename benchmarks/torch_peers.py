"""The kernels of kernel_set.py as a user of PyTorch would write them."""

import torch
from torch.nn import functional


def add(x, y):
    return x + y


broadcast_add, tanh, full_sum, matmul = add, torch.tanh, torch.sum, torch.matmul


def gelu(x):
    return functional.gelu(x, approximate="tanh")


def adam(weights, gradient, mean, spread):
    mean, spread = 0.9 * mean + 0.1 * gradient, 0.999 * spread.abs() + 0.001 * gradient * gradient
    return weights - 0.001 * mean / (spread.sqrt() + 1e-8), mean, spread


def row_sum(x):
    return x.sum(1)


def column_sum(x):
    return x.sum(0)


def transpose(x):
    return x.T.contiguous()


def softmax(x):
    return x.softmax(-1)


def layer_norm(x, scale, shift):
    return functional.layer_norm(x, scale.shape, scale, shift)
