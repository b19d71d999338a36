"""Memory rules for indexing, scattering and embeddings.

Boolean masks become integer indices first, as in torch, so the result's size depends on how many elements are set. The
kernels here track an upper bound on that (`max_nonzero`), even when the mask's values are unknown.

From native/cuda/Embedding.cu, EmbeddingBackwardKernel.cu and Indexing.cu.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import torch

from memcases.virtual_gpu.device.kernel_plans import Call, accumulator_size
from memcases.virtual_gpu.dispatch.kernels import PlannedKernel, VirtualGpu
from memcases.virtual_gpu.dispatch.op_table import declare, kernel, rule
from memcases.virtual_gpu.ops.sort import INDEX, radix_sort
from memcases.virtual_gpu.values.known_values import MASKS

_MOST_UNSORTED_INDICES = 3072
_ROWS_PER_PARTIAL_SUM = 10

# The meta kernel of some versions fails on a source without rows, which an expert that got no tokens adds.
declare("aten::index_add_", returns_self=True)
declare("aten::index_add", results=lambda named, release: named["self"].new_empty(named["self"].shape))

declare("aten::index*", mixes_devices=True)


@rule("aten::embedding_dense_backward")
def _embedding_backward(call: Call) -> None:
    """Sort the indices if there are many, and add up the rows of each index ten at a time."""
    gradient, indices = call["grad_output"], call["indices"]
    count, size = indices.numel(), indices.element_size()
    call.contiguous(indices, gradient)
    if count <= _MOST_UNSORTED_INDICES and not call["scale_grad_by_freq"]:
        return
    call.temporary(count * size)
    call.temporary(count * size)
    positions = call.temporary(count * size)
    radix_sort(call, count, size)
    call.free(positions)
    call.outputs()
    call.temporary(count * size)
    call.temporary(INDEX)
    call.briefly(count * size)
    distinct = min(count, call["num_weights"])
    sums = count // _ROWS_PER_PARTIAL_SUM + distinct
    rows = sums * gradient.shape[-1] * accumulator_size(gradient)
    call.briefly(distinct * size, distinct * size, INDEX, sums * size, rows)


@kernel("aten::index.Tensor")
def _index(gpu: VirtualGpu, tensor: Any, indices: list[Any]) -> Any:
    if not tensor.is_cuda:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    if any(each is not None and _selects_nothing(each) for each in indices):
        gpu.placeholders.meet_empty_mask()
    picked = _planned("aten::index.Tensor", gpu)(tensor, _as_integers(indices, tensor.device))
    if tensor.dtype in (torch.int32, torch.int64) and not gpu.values.known(picked):
        gpu.values.write_most_kinds(picked, gpu.values.max_distinct(tensor))
    return picked


def _selects_nothing(index: Any) -> bool:
    return not index.numel() or (index.dtype in MASKS and not index.is_cuda and not index.any())


def _as_integers(indices: list[Any], device: Any) -> list[Any]:
    """Turn masks into integer indices, and move all indices to the GPU, as native/IndexingUtils.h does."""
    integers: list[Any] = []
    for entry in indices:
        integers += entry.nonzero().unbind(1) if entry is not None and entry.dtype in MASKS else [entry]
    return [None if entry is None else entry.to(device) for entry in integers]


@functools.lru_cache(maxsize=None)
def _planned(overload: str, gpu: VirtualGpu) -> Callable[..., Any]:
    return PlannedKernel(overload, gpu).without_shortcut


@kernel("aten::_index_put_impl_.default")
def _put(
    gpu: VirtualGpu, tensor: Any, indices: list[Any], values: Any, accumulate: bool = False, unsafe: bool = False
) -> Any:
    """Run index_put_. In native/TensorAdvancedIndexing.cpp, a CPU scalar with one mask acts as masked_fill_."""
    given = [index for index in indices if index is not None]
    is_one_number = not accumulate and values.numel() == 1 and not values.is_cuda
    is_fill = is_one_number and len(given) == 1 and given[0].device == tensor.device
    if tensor.is_cuda and not is_fill and any(index.dtype in MASKS for index in given):
        indices = _as_integers(indices, tensor.device)
        given = [index for index in indices if index is not None]
    most = tensor.numel()
    if tensor.dtype in MASKS and len(given) == tensor.dim() and not any(index.dtype in MASKS for index in given):
        most = gpu.values.max_nonzero(tensor) + math.prod(torch.broadcast_shapes(*(index.shape for index in given)))
    _planned("aten::_index_put_impl_", gpu)(tensor, indices, values, accumulate, unsafe)
    gpu.values.write_most_set(tensor, most)
    return tensor


@kernel("aten::index_fill_.int_Scalar")
def _fill(gpu: VirtualGpu, tensor: Any, dim: int, index: Any, number: Any) -> Any:
    """Run index_fill_, and bound how much of a mask is set. Recent versions use it for `mask[indices] = 1`."""
    is_mask = tensor.dtype in MASKS and tensor.dim() == 1
    most = gpu.values.max_nonzero(tensor) + index.numel() if is_mask else tensor.numel()
    _planned("aten::index_fill_.int_Scalar", gpu)(tensor, dim, index, number)
    gpu.values.write_most_set(tensor, most)
    return tensor


def _scatter_number(overload: str, gpu: VirtualGpu, tensor: Any, dim: int, index: Any, number: Any) -> Any:
    """Scatter a scalar, and bound how many elements are set. This is how one_hot and top-k masks are made."""
    values = gpu.values
    is_zero = tensor.is_cuda and values.known(tensor) and values.uniform(tensor) == 0
    result = _planned(overload, gpu)(tensor, dim, index, number)
    if is_zero and not values.known(result):
        values.write_most_set(result, index.numel())
        if number == 1 and values.known(index):
            values.write_flags(result, lambda flags: flags.scatter_(dim, values.read(index), True))
    return result


for _overload in ("aten::scatter.value", "aten::scatter_.value"):
    declare(_overload, kernel=functools.partial(_scatter_number, _overload))


@kernel("aten::masked_select.default")
def _masked_select(gpu: VirtualGpu, tensor: Any, mask: Any) -> Any:
    tensor, mask = torch.broadcast_tensors(torch.atleast_1d(tensor), torch.atleast_1d(mask))
    return _index(gpu, tensor, [mask])


@rule("aten::index", shaped_by_data=False)
def _align_indices(call: Call) -> None:
    """Broadcast the indices, and copy them unless their strides then agree (native/TensorAdvancedIndexing.cpp)."""
    indices = torch.broadcast_tensors(*(index for index in call["indices"] if index is not None))
    if len({index.stride() for index in indices}) > 1:
        call.contiguous(*indices)


@rule("aten::_index_put_impl_", mixes_devices=True, returns_self=True)
def _index_put(call: Call) -> None:
    """Allocate for index_put_. To accumulate, it folds the indices into one linear index and sorts that."""
    indices = [index for index in call["indices"] if index is not None]
    if not indices or any(index.element_size() == 1 for index in indices):
        return
    if not call["accumulate"]:
        _align_indices(call)
        return
    count = torch.broadcast_tensors(*indices)[0].numel()
    call.contiguous(call["self"])
    wrapped = call.temporary(count * INDEX)
    call.temporary(count * INDEX)
    call.free(wrapped)
    for _ in indices[1:]:
        call.briefly(count * INDEX, count * INDEX)
    call.contiguous(call["values"])
    for _ in range(3):
        call.temporary(count * INDEX)
    radix_sort(call, count, INDEX)


@rule("aten::repeat_interleave")
def _repeat_interleave(call: Call) -> None:
    """native/Repeat.h"""
    call.contiguous(call["repeats"])
    call.temporary(call["repeats"].numel() * INDEX)


@rule("aten::where")
def _where(call: Call) -> None:
    """Cast both sides to the result's dtype first, as native/TensorCompare.cpp does."""
    dtype = call.first_result().dtype
    call.outputs()
    for side in (call["self"], call["other"]):
        if side.dtype != dtype:
            call.like(side.to(dtype))


@rule("aten::roll")
def _roll(call: Call) -> None:
    """Roll one dimension at a time, as native/cuda/TensorTransformations.cu does."""
    call.contiguous(call["self"])
    for _ in call["dims"][1:2]:
        call.like(call["self"])
