"""Outputs and workspaces of the fused attention kernels: flash, memory-efficient and cuDNN.

Each kernel has a `@results` function that shapes its outputs and a `@rule` that allocates in the kernel's order, for
forward and for backward. All work on [batch, position, head, feature]. sdpa_choice.py picks the kernel.

From native/transformers/cuda/: attention.cu, attention_backward.cu, flash_attn/flash_api.cpp (fmha_api.cpp for the
first flash kernel) and mem_eff_attention/kernel_backward.h.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from memcases.allocator.torch_versions import TorchVersion
from memcases.patching import torch_versions
from memcases.virtual_gpu.device.kernel_plans import Call, divide_up, round_up
from memcases.virtual_gpu.dispatch.kernels import VirtualGpu
from memcases.virtual_gpu.dispatch.op_table import declare, kernel, results, rule
from memcases.virtual_gpu.ops.sdpa_choice import choose_kernel

_FLASH, _EFFICIENT, _CUDNN = (f"aten::_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn"))
_FLOAT = 4
_CUDNN_BOOKKEEPING = 256


declare("aten::_scaled_dot_product_*", never_computed=True)
# xFormers and nested tensors call these, with sequences of any length.
declare("aten::_flash_attention_*", "aten::_efficient_attention_*", host_code=True)
# While a CUDA graph is captured, these keep their seeds on the GPU.
declare(_FLASH, _EFFICIENT, switches=torch.cuda.is_current_stream_capturing)


@kernel("aten::_fused_sdp_choice.default")
def _choice(gpu: VirtualGpu, *arguments: Any, **keywords: Any) -> int:
    return choose_kernel(gpu.devices, *arguments, **keywords)


def _meta(*shape: int, dtype: Any = torch.float32) -> Any:
    return torch.empty(shape, dtype=dtype, device="meta")


def _by_position(like: Any, features: int | None = None) -> Any:
    batch, heads, positions, own = like.shape
    return _meta(batch, positions, heads, features or own, dtype=like.dtype).transpose(1, 2)


def _seeds() -> tuple[Any, Any]:
    return _meta(dtype=torch.int64), _meta(dtype=torch.int64)


def _copy_unless_by_position(call: Call, *tensors: Any) -> None:
    call.contiguous(*(tensor.transpose(1, 2) for tensor in tensors))


@results(_FLASH)
def _flash_results(arguments: dict[str, Any], release: TorchVersion) -> Any:
    query, keys = arguments["query"], arguments["key"].shape[2]
    batch, heads, queries, _ = query.shape
    if release < torch_versions.FLASH_2:
        starts = [_meta(batch + 1, dtype=torch.int32) for _ in range(2)]
        seeds = _seeds() if release >= torch_versions.SEEDS_ARE_TENSORS else (0, 0)
        sums = _meta(batch, heads, round_up(queries, 16))
        return _by_position(query), sums, *starts, queries, keys, *seeds, _meta(0, dtype=query.dtype)
    seeds = (
        (_meta(2, dtype=torch.uint64), _meta(dtype=torch.uint64))
        if release >= torch_versions.FLASH_SEEDS_ON_GPU
        else _seeds()
    )
    output = torch.empty_like(query.transpose(1, 2)).transpose(1, 2)
    return output, _meta(batch, heads, queries), None, None, queries, keys, *seeds, _meta(0, dtype=query.dtype)


@rule(_FLASH)
def _flash(call: Call) -> None:
    if call.release < torch_versions.FLASH_2:
        _flash_1(call)
        return
    query = call["query"]
    if call.release < torch_versions.FLASH_SEEDS_ON_GPU and not torch.cuda.is_current_stream_capturing():
        call.on_host.update((2, 3))
    call.outputs(0, 1)
    splits = 1 if call["dropout_p"] else _key_splits(call)
    rows = splits * math.prod(query.shape[:3]) * _FLOAT if splits > 1 else 0
    partial = [call.temporary(rows), call.temporary(rows * _padded_head(call))]
    call.outputs()
    if call.release >= torch_versions.FLASH_SEEDS_ON_GPU:
        call.briefly(16 if call["dropout_p"] else 0)
        call.free(*partial)


def _padded_head(call: Call) -> int:
    head = call["query"].shape[3]
    return round_up(head, 64 if head > 128 and call.release >= torch_versions.FLASH_PADS_WIDE_HEADS_TO_64 else 32)


def _key_splits(call: Call) -> int:
    (batch, heads, queries, head), (_, key_heads, keys, _) = call["query"].shape, call["key"].shape
    if queries == 1:
        heads, queries = key_heads, heads // key_heads
    return key_splits(batch * heads, queries, keys, head, call.card.multiprocessors)


def key_splits(all_heads: int, queries: int, keys: int, head: int, multiprocessors: int) -> int:
    """Return how many ways flash splits the keys when there are too few queries to fill the GPU.

    It picks the fewest splits that come within 85% of the best occupancy.
    """
    blocks, room = all_heads * divide_up(queries, 64), 2 * multiprocessors
    if blocks >= 0.8 * room or not keys:
        return 1
    tiles = divide_up(keys, 256 if head <= 64 else 128 if head <= 128 else 64)
    use = {
        ways: blocks * ways / round_up(blocks * ways, room)
        for ways in range(1, min(128, room, tiles) + 1)
        if ways == 1 or divide_up(tiles, ways) != divide_up(tiles, ways - 1)
    }
    return min(ways for ways in use if use[ways] >= 0.85 * max(use.values()))


def _flash_1(call: Call) -> None:
    call.on_host.update((4, 5) if call.release >= torch_versions.SEEDS_ARE_TENSORS else ())
    call.outputs(2, 3)
    _copy_to_pack(call, call["query"], call["key"], call["value"])
    call.outputs(0)
    call.temporary(_accumulator_bytes(call, 64))
    call.outputs(1)


def _copy_to_pack(call: Call, *tensors: Any) -> None:
    """Copy the tensors whose batch and positions can't be viewed as one dimension, as FlashAttention 1 needs."""
    for tensor in tensors:
        batch, _, positions, _ = tensor.shape
        if batch > 1 and positions > 1 and tensor.stride(0) != positions * tensor.stride(2):
            call.like(tensor)


def _accumulator_bytes(call: Call, widest_in_long_tiles: int) -> int:
    query = call["query"]
    tile = 256 if query.shape[3] <= widest_in_long_tiles else 128
    return int(query.numel() * _FLOAT if call["key"].shape[2] > tile else 0)


@results(f"{_FLASH}_backward", f"{_CUDNN}_backward")
def _flash_gradients(arguments: dict[str, Any], release: TorchVersion) -> Any:
    inputs = [arguments[name] for name in ("query", "key", "value")]
    if release < torch_versions.FLASH_2:
        return tuple(map(_by_position, inputs))
    return tuple(torch.empty_like(tensor.transpose(1, 2)).transpose(1, 2) for tensor in inputs)


@rule(f"{_FLASH}_backward")
def _flash_backward(call: Call) -> None:
    query, key = call["query"], call["key"]
    batch, heads, queries, _ = query.shape
    if call.release < torch_versions.FLASH_2:
        _copy_to_pack(call, query, key, call["value"])
        _copy_unless_by_position(call, call["grad_out"])
        call.outputs()
        call.temporary(batch * heads * round_up(queries, 16) * _FLOAT)
        call.temporary(_accumulator_bytes(call, 32 if call.card.capability == (7, 5) else 64))
        return
    _copy_unless_by_position(call, call["grad_out"], call["out"])
    call.outputs()
    rows = batch * heads * round_up(queries, 128) * _FLOAT
    call.temporary(rows)
    call.temporary(rows * _padded_head(call))
    _ungrouped_gradients(call)


def _ungrouped_gradients(call: Call) -> None:
    """Allocate a gradient per query head for the keys and values that a group of heads shares."""
    group = call["query"].shape[1] // call["key"].shape[1]
    for tensor in (call["key"], call["value"]) if group > 1 else ():
        call.temporary(group * tensor.numel() * tensor.element_size())


@results(_EFFICIENT)
def _efficient_results(arguments: dict[str, Any], release: TorchVersion) -> Any:
    query = arguments["query"]
    sums = _meta(*query.shape[:2], round_up(query.shape[2], 32) if arguments["compute_log_sumexp"] else 0)
    return (
        _by_position(query, arguments["value"].shape[3]),
        sums,
        *(_seeds() if release >= torch_versions.SEEDS_ARE_TENSORS else ()),
    )


@rule(_EFFICIENT)
def _efficient(call: Call) -> None:
    on_gpu = call.release >= torch_versions.EFFICIENT_SEEDS_ON_GPU and not call["dropout_p"]
    if on_gpu or torch.cuda.is_current_stream_capturing():
        call.outputs(2, 3)
    else:
        call.on_host.update((2, 3))
    call.outputs()
    output = call.first_result()
    if output.element_size() < _FLOAT and output.shape[3] > 128:
        call.temporary(output.numel() * _FLOAT)


@results("aten::_chunk_grad_outputs_efficient_attention")
def _gradients_share_a_block(arguments: dict[str, Any], release: TorchVersion) -> bool:
    """Return False. Early versions share a block if the inputs do, but a block each comes to the same bytes."""
    return False


@results(f"{_EFFICIENT}_backward")
def _efficient_gradients(arguments: dict[str, Any], release: TorchVersion) -> Any:
    gradients = tuple(_by_position(arguments[name]) for name in ("query", "key", "value"))
    if release < torch_versions.EFFICIENT_TAKES_MASKS:
        return gradients
    if (bias := arguments["attn_bias"]) is None or not arguments["grad_input_mask"][3]:
        return *gradients, None
    keys = bias.shape[-1]
    return *gradients, _meta(*bias.shape[:-1], round_up(keys, 16), dtype=bias.dtype)[..., :keys]


@rule(f"{_EFFICIENT}_backward")
def _efficient_backward(call: Call) -> None:
    query, output = call["query"], call["out"]
    rows, half = math.prod(query.shape[:3]) * _FLOAT, query.element_size() < _FLOAT
    widest = max(query.shape[3], output.shape[3])
    _copy_unless_by_position(call, call["grad_out_"])
    call.outputs(0, 1, 2)
    if len(call.results) > 3:
        call.output_in(3, call.results[3].untyped_storage().nbytes())
    _ungrouped_gradients(call)
    if half and (widest <= 128 or call.card.capability != (7, 0)):
        delta = call.temporary(rows)
    else:
        # Ordinary ops work out each row's sum of the output times its gradient.
        steps = [call.temporary(output.numel() * _FLOAT) for _ in range(3 if half else 1)]
        steps.append(call.temporary(rows))
        delta = call.temporary(rows)
        call.free(*reversed(steps))
    if call.release >= torch_versions.EFFICIENT_TAKES_MASKS:
        call.temporary(_efficient_workspace(call, half, widest))
    call.free(delta)


def _efficient_workspace(call: Call, half: bool, widest: int) -> int:
    (batch, heads, queries, head), (_, _, keys, value_head) = call["query"].shape, call["value"].shape
    tall, wide = _efficient_tile(call, half, widest)
    size = divide_up(queries, tall) * divide_up(head, wide) * (16 + tall * wide * _FLOAT)
    if half and widest > tall:
        splits = max(1, min(divide_up(keys, wide), 200 // (batch * heads)))
        staged = wide if call.release >= torch_versions.EFFICIENT_STAGES_ONE_TILE else round_up(keys, wide)
        size += splits * staged * (round_up(head, tall) + round_up(value_head, tall)) * _FLOAT
    return int(batch * heads * size)


def _efficient_tile(call: Call, half: bool, widest: int) -> tuple[int, int]:
    """Return the tile of the first kernel in mem_eff_attention/kernels/cutlassB.h that fits head and shared memory."""
    capability = call.card.capability
    has_large_shared_memory = capability in ((8, 0), (9, 0), (10, 0))
    if widest <= 64 or capability < (7, 0):
        return 64, 64
    if not half:
        return (128, 64) if has_large_shared_memory else (64, 64)
    if has_large_shared_memory and widest <= 128:
        return 128, 128
    if capability[0] == 7 or widest > 128 or (widest <= 96 and not call["dropout_p"]):
        return 128, 64
    return 64, 64


@results(_CUDNN)
def _cudnn_results(arguments: dict[str, Any], release: TorchVersion) -> Any:
    query, value = arguments["query"], arguments["value"]
    output = torch.empty_like(query) if query.shape[3] == value.shape[3] else _by_position(query, value.shape[3])
    sums = _meta(*query.shape[:3], 1) if arguments.get("compute_log_sumexp", True) else None
    return output, sums, None, None, query.shape[2], value.shape[2], *_seeds(), None


@rule(_CUDNN)
def _cudnn(call: Call) -> None:
    """Take the workspace that cuDNN asked for on an H100. That of a single query is under 1 MiB, and left out."""
    call.outputs(*range(len(call.results))[-2:])
    call.outputs()
    call.workspace("cuDNN", _CUDNN_BOOKKEEPING if call["query"].shape[2] > 1 else 0, kept=False)


@rule(f"{_CUDNN}_backward")
def _cudnn_backward(call: Call) -> None:
    """Take a workspace for the float32 query gradients, a sum per row, and a gradient per head for shared keys."""
    query, key, value = call["query"], call["key"], call["value"]
    group = query.shape[1] // key.shape[1]
    size = _CUDNN_BOOKKEEPING + math.prod(query.shape[:3]) * (query.shape[3] + 1) * _FLOAT
    size += group * (key.numel() + value.numel()) * key.element_size() if group > 1 else 0
    call.outputs()
    call.workspace("cuDNN", size, kept=False)
    call.assumptions["cudnn-attention-workspace"] = (
        "cuDNN's attention takes the workspace that cuDNN 9 took on an H100 (first at {here})."
    )
