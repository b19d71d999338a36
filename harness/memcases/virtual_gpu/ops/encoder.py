"""The inference kernels of nn.TransformerEncoderLayer and nn.MultiheadAttention, which are made of other ops.

From native/transformers/transformer.cpp, attention.cpp and cuda/attention.cu.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from memcases.patching import internals
from memcases.virtual_gpu.dispatch.kernels import VirtualGpu
from memcases.virtual_gpu.dispatch.op_table import kernel
from memcases.virtual_gpu.ops.sdpa_choice import KERNELS

_HEAD_ALIGNMENT = 8


def _run_cpu_kernel(name: str, *arguments: Any) -> Any:
    """Run the op's CPU kernel. It only calls other ops, which dispatch back to the virtual GPU."""
    return internals.call_cpu_kernel(internals.find_op(name), arguments, {})


@kernel("aten::_transformer_encoder_layer_fwd.default")
def _encode(gpu: VirtualGpu, *arguments: Any) -> Any:
    return _run_cpu_kernel("aten::_transformer_encoder_layer_fwd", *arguments)


@kernel("aten::_nested_tensor_from_mask.default")
def _drop_padding(gpu: VirtualGpu, padded: Any, mask: Any, *others: Any) -> Any:
    """Nest the rows that a mask keeps, as native/nested/NestedTensorMath.cpp does. An unknown mask keeps them all."""
    if gpu.values.known(mask) and not gpu.values.is_made_up(mask):
        return _run_cpu_kernel("aten::_nested_tensor_from_mask", padded, mask, *others)
    if gpu.placeholders.refuses:
        gpu.placeholders.stop_for_data("a nested tensor", mask)
    rows, longest, width = padded.shape
    sizes = [[gpu.placeholders.upper_bound("A padding mask", longest), width]] * rows
    return torch._nested_from_padded(padded, torch.tensor(sizes, device="cpu"), False)


@kernel("aten::_native_multi_head_attention.default")
def _attend(gpu: VirtualGpu, source: Any, key: Any, value: Any, *others: Any) -> Any:
    """Run multi-head attention. Unmasked self-attention that needs no weights uses a fused kernel if one fits."""
    width, heads, weight, bias, output_weight, output_bias, *options = others
    mask, needs_weights = (*options, *(None, True)[len(options) :])[:2]

    def by_head(tensor: Any) -> Any:
        return tensor.view(source.shape[0], -1, heads, width // heads).transpose(1, 2)

    to_itself = source.is_set_to(key) and source.is_set_to(value)
    plain = to_itself and mask is None and not needs_weights and width // heads % _HEAD_ALIGNMENT == 0
    if not plain or KERNELS[internals.attention_choice(*[by_head(source)] * 3)] == "math":
        return _run_cpu_kernel("aten::_native_multi_head_attention", source, key, value, *others)
    projected = functional.linear(source, weight, bias)
    attended = functional.scaled_dot_product_attention(*map(by_head, projected.chunk(3, -1)))
    merged = attended.transpose(1, 2).reshape(source.shape)
    result = functional.linear(merged, output_weight, output_bias)
    del merged, attended, projected
    return result, None


@kernel("aten::_transform_bias_rescale_qkv.default")
def _split_projection(gpu: VirtualGpu, projected: Any, bias: Any, heads: int) -> Any:
    """Split the projection into queries, keys and values, which share one block."""
    parts = projected.view(*projected.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
    block = parts.clone(memory_format=torch.contiguous_format)
    block += bias.view(3, 1, heads, 1, -1)
    block[0].mul_(block.shape[-1] ** -0.5)
    return block.unbind()
