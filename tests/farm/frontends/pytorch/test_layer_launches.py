"""A layer of Transformers' models takes at most 8 launches on a GPU, and the simulator gives PyTorch's values."""

import copy

import pytest
import torch
import transformers
from torch.export import Dim

import farm
from benchmarks.torch_models import Decoder, error_of

pytestmark = pytest.mark.large
BATCH, LENGTH = Dim("batch", min=1, max=8), Dim("length", min=1, max=32)
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96}


def tokens(batch, length):
    return torch.arange(batch * length).view(batch, length) % 50


def bert(layers, dtype):
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, num_hidden_layers=layers, **SIZES))
    return model, (tokens(2, 9), tokens(2, 9) % 7 < 5), ({0: BATCH, 1: LENGTH},) * 2


def vit(layers, dtype):
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_hidden_layers=layers, **SIZES)
    return transformers.ViTModel(config), (torch.randn(2, 3, 16, 16, dtype=dtype),), None


def decoder(model, dtype, *, is_dynamic):
    module, (batch, length) = Decoder(model), (2, 9) if is_dynamic else (1, 1)
    cache = [tuple(torch.randn_like(each, dtype=dtype) for each in pair) for pair in module.empty_cache(batch, 40)]
    shapes = ({0: BATCH, 1: LENGTH}, None, [({0: BATCH},) * 2] * len(cache))
    return module, (tokens(batch, length), torch.tensor(3), cache), shapes if is_dynamic else None


def gpt2(layers, dtype, *, is_dynamic=True, width=64):
    config = transformers.GPT2Config(vocab_size=50, n_layer=layers, n_embd=width, n_head=4, n_positions=40)
    return decoder(transformers.GPT2LMHeadModel(config), dtype, is_dynamic=is_dynamic)


def llama(layers, dtype, *, is_dynamic=True):
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=layers, num_key_value_heads=2, **SIZES)
    return decoder(transformers.LlamaForCausalLM(config), dtype, is_dynamic=is_dynamic)


@pytest.mark.parametrize(
    ("make", "dtype", "settings", "expected"),
    [
        (bert, torch.float16, {}, 7),
        (vit, torch.float32, {}, 7),
        (gpt2, torch.float32, {}, 8),
        # At this width, the K of the last matmul is split.
        (gpt2, torch.float16, {"is_dynamic": False, "width": 320}, 8),
        (llama, torch.float32, {}, 8),
        (llama, torch.bfloat16, {"is_dynamic": False}, 8),
    ],
)
@torch.no_grad()
def test_a_layer_takes_at_most_8_launches(make, dtype, settings, expected):
    torch.manual_seed(0)
    counts = []
    for layers in (1, 2):
        module, arguments, shapes = make(layers, dtype, **settings)
        program = farm.compile(module.to(dtype).eval(), "sim", args=arguments, dynamic_shapes=shapes)
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        assert error_of(program(*ours), module(*theirs)) < max(8 * torch.finfo(dtype).eps, 1e-4)
        counts.append(len(program.launches))
    assert counts[1] - counts[0] == expected
