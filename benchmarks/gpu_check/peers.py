"""The programs of timed.py as a user of PyTorch would write them. The check runs this file on its own."""

import torch
from torch.nn import functional

# cuDNN then times its algorithms in the first call, and keeps the best.
torch.backends.cudnn.benchmark = True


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


matmul_f16_4096 = matmul_f16_8192 = matmul_bf16_8192 = matmul_f16_split_k = matmul


def matmul_f16_8192_nk(x, weights):
    return x @ weights.T


matmul_f16_1_row_nk = matmul_f16_16_rows_nk = matmul_f16_8192_nk


def matmul_int8_8192_nk(x, weights):
    # On a GPU, `torch.matmul` takes no integers. This is how PyTorch reaches cuBLAS for them.
    return torch._int_mm(x, weights.T)


def matmul_epilogue(x, weights, bias, skip):
    return gelu(functional.linear(x, weights, bias)) + skip


def matmul_from_int8(x, weights, scales):
    return x @ (weights.to(x.dtype).view(*scales.shape, -1) * scales[..., None]).view(weights.shape).T


def attention_64(query, key, value, **mask):
    return functional.scaled_dot_product_attention(query, key, value, enable_gqa=query.size(1) > key.size(1), **mask)


def attention_causal(query, key, value):
    return attention_64(query, key, value, is_causal=True)


attention_128 = attention_256 = attention_decoding = attention_64
attention_grouped = attention_causal


def conv_1x1(image, filter_, stride=1):
    """The permutations copy nothing: they give PyTorch's `channels_last`, which cuDNN is fastest with."""
    operands = image.permute(0, 3, 1, 2), filter_.permute(0, 3, 1, 2)
    return functional.conv2d(*operands, stride=stride, padding=filter_.size(1) // 2).permute(0, 2, 3, 1)


def conv_stem(image, filter_):
    return conv_1x1(image, filter_, stride=2)


conv_3x3_64 = conv_3x3_256 = conv_1x1
layer_norm_f16_768, softmax_f16_4096 = layer_norm, softmax


def rms_norm_bf16_4096(x, scale):
    return functional.rms_norm(x, scale.shape, scale, 1e-5)


def add_rms_norm_bf16_8192(x, skip, scale):
    total = x + skip
    return total, rms_norm_bf16_4096(total, scale)


def log_softmax_bf16_50257(x):
    return x.log_softmax(-1)


def _gpt2(tokens, positions, weights, attention):
    embeddings, position_embeddings, last_scale, last_shift, *rest = weights
    x = embeddings[tokens] + position_embeddings[positions]
    for layer in range(len(rest) // 12):
        first_norm, into_heads, out_of_heads, second_norm, up, down = [
            rest[at : at + 2] for at in range(12 * layer, 12 * layer + 12, 2)
        ]
        heads = functional.linear(layer_norm(x, *first_norm), *into_heads).view(*tokens.shape, 3, -1, 64)
        attended = attention(layer, *heads.permute(2, 0, 3, 1, 4).unbind())
        x = x + functional.linear(attended.transpose(1, 2).reshape(x.shape), *out_of_heads)
        x = x + functional.linear(gelu(functional.linear(layer_norm(x, *second_norm), *up)), *down)
    return layer_norm(x[:, -1], last_scale, last_shift) @ embeddings.T


def gpt2_prefill(tokens, *weights):
    return _gpt2(tokens, slice(tokens.size(1)), weights, lambda _, *operands: attention_causal(*operands))


def gpt2_decoding(tokens, position, *rest):
    caches, position = [each for each in rest if each.dim() == 4], position.long()
    is_cached = (torch.arange(caches[0].size(2), device=position.device) <= position)[None]

    def attention(layer, query, key, value):
        keys, values = caches[2 * layer].index_copy_(2, position, key), caches[2 * layer + 1]
        return attention_64(query, keys, values.index_copy_(2, position, value), attn_mask=is_cached)

    return _gpt2(tokens, position, rest[len(caches) :], attention), *caches
