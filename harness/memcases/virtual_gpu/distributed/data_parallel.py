"""Broadcast, scatter, gather and reduce between the GPUs of one process: what nn.DataParallel is built on.

These replace torch/csrc/cuda/comm.cpp and nccl.cpp, and allocate what those do, in their order. The Python above them,
in torch.nn.parallel and torch.cuda.comm, runs unchanged.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator, Sequence

import torch

from memcases.patching import internals
from memcases.protocol.roles import GRADIENTS
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.device.unsupported import refusal
from memcases.virtual_gpu.dispatch.kernels import VirtualGpu
from memcases.virtual_gpu.values.known_values import address_of, is_small

_NCCL_BUFFERS = (
    "NCCL's own buffers lie outside torch's allocator and aren't counted, so each real GPU has less room than this "
    "(first at {here})."
)
_HOST = -1
# The order of c10/core/ScalarType.h, in which the last bucket of each dtype is sent. Rarer dtypes follow.
_TYPE_ORDER = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "bool", "bfloat16")
_UNMODELLED_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "init_rank")


def connect_gpus(gpu: VirtualGpu) -> None:
    transfers = _Transfers(gpu)
    for name in ("broadcast", "broadcast_out", "broadcast_coalesced", "scatter", "scatter_out", "gather", "gather_out"):
        internals.replace_transfer(name, getattr(transfers, name))
    internals.replace_transfer("nccl_reduce", transfers.reduce)
    for name in _UNMODELLED_COLLECTIVES:
        advice = "Use torch.cuda.comm."
        internals.replace_transfer(f"nccl_{name}", refusal(gpu.devices.assume, f"torch.cuda.nccl.{name}", advice))
    _mark_replicas_gradients(gpu.devices)


def _mark_replicas_gradients(devices: VirtualDevices) -> None:
    """Label the replicas' gradients as gradients. No parameter owns them, so they would count as activations."""

    def mark_and_add_up(add_up: Any, context: Any, *gradients: Any) -> Any:
        for gradient in gradients:
            if gradient.layout == torch.strided and (address := address_of(gradient)):
                devices.block(address).tag.role = GRADIENTS
        return add_up(context, *gradients)

    internals.wrap_broadcast_backward(lambda add_up: functools.partial(mark_and_add_up, add_up))


class _Transfers:
    """Transfers between GPUs. Each public method replaces the function of torch._C that has its name."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._virtual_devices, self._values = gpu.devices, gpu.values

    def broadcast(self, tensor: Any, devices: Sequence[int]) -> list[Any]:
        source = tensor.get_device()
        copies = [tensor if gpu == source else tensor.new_empty(tensor.shape, device=_gpu(gpu)) for gpu in devices]
        self.broadcast_out(tensor, [copy for copy in copies if copy is not tensor])
        return copies

    def broadcast_out(self, tensor: Any, copies: Sequence[Any]) -> list[Any]:
        _require_gpus(copies)
        _require(all(copy.shape == tensor.shape for copy in copies), "Expected all output tensors to have same shape")
        if copies and torch.cuda.nccl.is_available([tensor, *copies]):
            self._virtual_devices.assume("nccl-buffers", _NCCL_BUFFERS)
        return [copy.copy_(tensor, non_blocking=True) for copy in copies]

    def broadcast_coalesced(self, tensors: Sequence[Any], devices: Sequence[int], buffer_size: int) -> list[list[Any]]:
        """Return each GPU's tensors: the originals on the first, and views of one flat block per bucket elsewhere."""
        _require(all(each.get_device() == devices[0] for each in tensors), "All tensors must be on devices[0]")
        replicas = [list(tensors) for _ in devices]
        for bucket in _buckets(tensors, buffer_size):
            for replica, parts in zip(replicas[1:], self._broadcast_flat([tensors[at] for at in bucket], devices)):
                for position, part in zip(bucket, parts):
                    replica[position] = part
        return replicas

    def _broadcast_flat(self, tensors: Sequence[Any], devices: Sequence[int]) -> list[list[Any]]:
        """Broadcast one bucket as a flat tensor. The first GPU's flat copy lasts only as long as this call."""
        _, *copies = self.broadcast(internals.flatten(tensors), devices)
        if origin := address_of(tensors[0]):
            for copy in copies:
                self._virtual_devices.block(address_of(copy)).tag.role = self._virtual_devices.block(origin).tag.role
        # `.data` gives each a version counter of its own, so that writing to one doesn't spoil another for backward.
        return [[part.data for part in internals.unflatten(copy, tensors)] for copy in copies]

    def scatter(
        self, tensor: Any, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Sequence[Any] | None
    ) -> list[Any]:
        """Return a chunk on each GPU. The chunk for the tensor's own GPU stays a view."""
        _require(len(devices) > 0, "Expected at least one device to scatter to")
        _require(sizes is None or len(sizes) == len(devices), "Expected devices and chunk_sizes to be of same length")
        chunks = list(tensor.chunk(len(devices), dim) if sizes is None else tensor.split_with_sizes(sizes, dim))
        for position, gpu in enumerate(devices[: len(chunks)]):
            if gpu != tensor.get_device():
                with self._on_stream(streams, position, gpu):
                    chunks[position] = chunks[position].to(_gpu(gpu), non_blocking=True)
        return chunks

    def scatter_out(self, tensor: Any, parts: Sequence[Any], dim: int, streams: Sequence[Any] | None) -> list[Any]:
        _require_gpus(parts)
        for position, (part, chunk) in enumerate(zip(parts, _split_like(tensor, parts, dim))):
            with self._on_stream(streams, position, part.get_device()):
                part.copy_(chunk, non_blocking=True)
        return list(parts)

    def gather(self, parts: Sequence[Any], dim: int, destination: int | None) -> Any:
        _require_gpus(parts)
        _require(len(parts) > 0, "Expected at least one tensor to gather from")
        shape = list(parts[0].shape)
        shape[dim] = sum(part.size(dim) for part in parts)
        formats = {internals.suggested_memory_format(part) for part in parts}
        layout = formats.pop() if len(formats) == 1 else torch.contiguous_format
        device = "cpu" if destination == _HOST else "cuda" if destination is None else _gpu(destination)
        whole = torch.empty(shape, dtype=parts[0].dtype, device=device, memory_format=layout)
        return self.gather_out(parts, whole, dim)

    def gather_out(self, parts: Sequence[Any], whole: Any, dim: int) -> Any:
        _require_gpus(parts)
        for part, chunk in zip(parts, _split_like(whole, parts, dim)):
            chunk.copy_(part, non_blocking=whole.is_cuda)
        return whole

    def reduce(self, inputs: Sequence[Any], output: Any, root: int, operation: int, *unused: Any) -> None:
        """Reduce into `output`. This allocates nothing, since NCCL writes straight into it."""
        self._virtual_devices.assume("nccl-buffers", _NCCL_BUFFERS)
        values = self._values
        is_small_sum = operation == torch.cuda.nccl.SUM and is_small(output.numel(), output.dtype)
        if is_small_sum and all(map(values.known, inputs)):
            values.write(output, sum(values.read(each).reshape(output.shape) for each in inputs))
        else:
            values.forget(output)

    @contextlib.contextmanager
    def _on_stream(self, streams: Sequence[Any] | None, position: int, gpu: int) -> Iterator[None]:
        """Switch to a chunk's side stream, if it has one. A batch from the host so uses that stream's cached blocks."""
        backend = self._virtual_devices.backend
        self._virtual_devices.allocator(gpu)
        before = backend.get_stream(gpu)
        if streams and position < len(streams) and (stream := streams[position]) is not None:
            _require(stream.device_index == gpu, f"Expected the stream at index {position} to be on device {gpu}")
            backend.set_stream(gpu, stream.stream_id)
        try:
            yield
        finally:
            backend.set_stream(gpu, before)


def _buckets(tensors: Sequence[Any], limit: int) -> list[list[int]]:
    """Return each bucket's indices into `tensors`. It has one dtype, and closes when full.

    From torch/csrc/utils/tensor_flatten.cpp.
    """
    full: list[list[int]] = []
    filling: dict[str, list[int]] = {name: [] for name in _TYPE_ORDER}
    sizes: dict[str, int] = {}
    for position, tensor in enumerate(tensors):
        name = str(tensor.dtype).rpartition(".")[2]
        filling.setdefault(name, []).append(position)
        sizes[name] = sizes.get(name, 0) + tensor.numel() * tensor.element_size()
        if sizes[name] >= limit:
            full.append(filling[name])
            filling[name], sizes[name] = [], 0
    return full + [bucket for bucket in filling.values() if bucket]


def _split_like(whole: Any, parts: Sequence[Any], dim: int) -> Sequence[Any]:
    chunks: Sequence[Any] = whole.split_with_sizes([part.size(dim) for part in parts], dim)
    for position, (chunk, part) in enumerate(zip(chunks, parts)):
        message = f"Tensor at index {position} has invalid shape {list(part.shape)}, but expected {list(chunk.shape)}"
        _require(chunk.shape == part.shape, message)
    return chunks


def _gpu(index: int) -> Any:
    _require(index >= 0, f"Expected non-negative device index, but got {index}")
    return torch.device("cuda", index)


def _require_gpus(tensors: Sequence[Any]) -> None:
    _require(all(tensor.is_cuda for tensor in tensors), "Expected all tensors to be CUDA tensors")


def _require(condition: bool, message: str) -> None:
    """Raise RuntimeError unless the condition holds, so that a program's mistake fails as it does in torch."""
    if not condition:
        raise RuntimeError(message)
