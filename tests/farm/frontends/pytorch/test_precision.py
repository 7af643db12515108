"""In which types a model's matmuls reach the compiler, which decides what matrix instructions they may use."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional

from farm.frontends.pytorch.exporting import Example
from farm.frontends.pytorch.modules import read_torch_object
from tests.support.torch_modules import Function


def code_of(module, *arguments):
    source, _ = read_torch_object(module, Example(arguments, None, None), None)
    return source.code.decode()


def test_high_precision_allows_tf32_and_is_not_taken_from_the_cache():
    module, x = nn.Linear(8, 8).eval(), torch.ones(4, 8)
    assert "HIGH" not in code_of(module, x)
    torch.set_float32_matmul_precision("high")
    try:
        assert "precision HIGH>" in code_of(module, x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "HIGH" not in code_of(module, x)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_narrow_operands_stay_narrow(dtype, name):
    def products(x, w):
        attended = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        convolved = functional.conv2d(x, x[:, :, :3, :3], w[0, :2])
        return attended, convolved, functional.linear(x, w, w[0]), x @ w, torch.einsum("bhij,bhkj->bhik", x, x)

    code = code_of(Function(products), torch.ones(2, 2, 8, 8, dtype=dtype), torch.ones(8, 8, dtype=dtype))
    operands = re.findall(r"(?:dot_general|convolution).* : \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", code)
    assert operands == [(name, name)] * 6
