"""Ops that move data between the host and a GPU: copy_, item(), equal and pin_memory. From native/cuda/Copy.cu.

A copy allocates the temporaries that torch's would, and waits for the stream if torch's would. Small values that are
copied to the GPU stay known. Reading unknown values back gives placeholders, which are made-up values.
"""

from __future__ import annotations

from typing import Any

import torch

from memcases.checkpoints import no_weights
from memcases.patching import internals
from memcases.patching.threads import OneThread
from memcases.profiler.advise import effort
from memcases.virtual_gpu.device import host_zeros
from memcases.virtual_gpu.device.block_tags import Request
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.dispatch.kernels import VirtualGpu
from memcases.virtual_gpu.dispatch.op_table import kernel
from memcases.virtual_gpu.values.known_values import Guess, KnownValues, address_of, is_small


@kernel("aten::copy_.default")
def _copy(gpu: VirtualGpu, destination: Any, source: Any, non_blocking: bool = False) -> Any:
    with internals.without_overrides():
        if not isinstance(source, torch.Tensor):
            # torch hands a kernel the Python number that the program gave, and not the tensor that wraps it.
            source = torch.tensor(source, dtype=torch.float64 if isinstance(source, float) else None, device="cpu")
        if source.shape != destination.shape:
            source = source.expand(destination.shape)
        _stage_transfer(destination, source, non_blocking)
        if effort.is_counting:
            effort.spent[effort.MOVED] += sum(effort.size_of(each) for each in (source, destination) if each.is_cuda)
            effort.spent[effort.SENT] += effort.size_of(destination) * (source.device != destination.device)
        if destination.is_cuda:
            _describe_copied_block(gpu.devices, destination)
            with OneThread():
                _copy_to_gpu(gpu.values, destination, source)
        else:
            _copy_to_host(gpu, destination, source)
        device = (destination if destination.is_cuda else source).get_device()
        gpu.devices.backend.launch(gpu.devices.backend.get_stream(device))
        if destination.is_cuda != source.is_cuda and not non_blocking:
            gpu.devices.wait_for_stream(device, is_read=source.is_cuda)
    return destination


def _describe_copied_block(devices: VirtualDevices, destination: Any) -> None:
    """Give the destination's block a shape and dtype. `to`, `clone` and `contiguous` report only a size from C++."""
    if address := address_of(destination):
        tag = devices.block(address).tag
        if tag.request.shape is None and tag.request.size == destination.numel() * destination.element_size():
            tag.request = Request("copy", tag.request.size, destination.shape, destination.dtype)


def _copy_to_host(gpu: VirtualGpu, destination: Any, source: Any) -> None:
    gpu.placeholders.doubt_host_code(source)
    values = gpu.placeholders.read("a copy to the host", source, bulk=True)
    is_known = gpu.values.known(source)
    # Known integers may be indices. Large floats would be unknown anyway, once they came back to the GPU.
    if (not is_known or source.is_floating_point()) and no_weights.is_weight(source) and _is_whole(destination):
        no_weights.leave_unwritten(destination)
        if host_zeros.can_clear(destination):
            host_zeros.map_zeros(destination)
    elif host_zeros.can_clear(destination) and not is_known and host_zeros.is_for_a_state_dict():
        host_zeros.clear(gpu.devices, destination)
    else:
        destination.copy_(values)


def _is_whole(tensor: Any) -> bool:
    return bool(tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes())


def _copy_to_gpu(values: KnownValues, destination: Any, source: Any) -> None:
    if not values.known(source):
        guess = _guess_of_copy(values, destination, source)
        values.copy_limits(destination, source)
        if guess:
            values.write_guess(destination, guess._replace(value=guess.value.to(destination.dtype)))
    elif values.share(destination, source):
        return
    elif is_small(source.numel(), source.dtype):
        is_made_up = values.is_made_up(source) or values.is_made_up(destination)
        values.write(destination, values.read(source))
        if is_made_up:
            values.mark_made_up(destination)
    elif source.is_cuda and (single := values.uniform(source)) is not None:
        values.write(destination, single)
    else:
        values.forget(destination)


def _guess_of_copy(values: KnownValues, destination: Any, source: Any) -> Guess | None:
    """Return a guess at the copy's values, if any. A mask that is cast to integers is about to be counted."""
    if not is_small(destination.numel(), destination.dtype) or destination.is_complex() or source.is_complex():
        return None
    if destination.is_floating_point() != source.is_floating_point():
        return None
    is_counted = source.dtype == torch.bool != destination.dtype
    return values.guess(source) or (Guess(torch.ones((), device="cpu")) if is_counted else None)


def _stage_transfer(destination: Any, source: Any, non_blocking: bool) -> None:
    """Allocate and free the temporaries of a copy that one memcpy can't do. The shapes must be equal."""
    if destination.is_cuda == source.is_cuda or _one_memcpy(destination, source):
        return
    on_gpu = destination if destination.is_cuda else source
    if non_blocking and source.is_cuda and source.dtype != destination.dtype:
        on_gpu = torch.empty_like(source, dtype=destination.dtype)
    if not on_gpu.is_contiguous():
        torch.empty(on_gpu.shape, dtype=on_gpu.dtype, device=on_gpu.device)


def _one_memcpy(destination: Any, source: Any) -> bool:
    if destination.dtype != source.dtype:
        return False
    span = 1
    for ours, theirs, length in sorted(zip(destination.stride(), source.stride(), source.shape)):
        if length > 1 and not ours == theirs == span:
            return False
        span *= length
    return True


@kernel("aten::_local_scalar_dense.default")
def _item(gpu: VirtualGpu, tensor: Any) -> Any:
    gpu.devices.wait_for_stream(tensor.get_device())
    gpu.placeholders.doubt_host_code(tensor)
    return gpu.placeholders.read("item(), or an `if`,", tensor).item()


@kernel("aten::equal.default")
def _equal(gpu: VirtualGpu, one: Any, other: Any) -> Any:
    gpu.devices.wait_for_stream(max(one.get_device(), other.get_device()))
    if one.shape != other.shape or one.is_set_to(other):
        return one.shape == other.shape
    gpu.placeholders.doubt_host_code(one, other)
    if unknown := [tensor for tensor in (one, other) if not gpu.values.known(tensor)]:
        return gpu.placeholders.answer("equal", unknown[0], usual=False)
    return torch.equal(gpu.values.read(one), gpu.values.read(other))


@kernel("aten::_pin_memory.default", unless_composite=True)
def _pin(gpu: VirtualGpu, tensor: Any, device: Any = None) -> Any:
    """Return a pinned copy of a host tensor. The op reaches the CUDA dispatch key only to ask the driver."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, pin_memory=True).copy_(tensor)


@kernel("aten::is_pinned.default", unless_composite=True)
def _is_pinned(gpu: VirtualGpu, tensor: Any, device: Any = None) -> bool:
    return bool(gpu.devices.backend.is_pinned(address_of(tensor)))
