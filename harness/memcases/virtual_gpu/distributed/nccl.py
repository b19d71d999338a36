"""NCCL's GPU memory: each communicator's buffers, and how long a collective keeps its tensors from being reused.

The rules are those of PyTorch's torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch

from memcases.patching import torch_versions
from memcases.sizes import MiB, format_size
from memcases.virtual_gpu.device.gpus import VirtualDevices
from memcases.virtual_gpu.distributed.collective_calls import CollectiveCall
from memcases.virtual_gpu.values.known_values import address_of

# What an all-reduce took on A100s with NVLink, in a group of two and in larger ones.
_SOURCE = "https://github.com/NVIDIA/nccl/issues/964"
_FOR_A_PAIR, _FOR_MORE = 544 * MiB, 688 * MiB
_AVOID_RECORD_STREAMS = ("TORCH_NCCL_AVOID_RECORD_STREAMS", "NCCL_AVOID_RECORD_STREAMS")


class PendingTensors(NamedTuple):
    """What a call's Work holds: `outputs` while it lives, and `stash` until it is waited for."""

    stream: Any
    outputs: list[Any]
    stash: list[Any]


class _Communicator(NamedTuple):
    stream: Any
    size: int


class Nccl:
    """One group's communicators. `buffers` is the bytes that each takes, if --nccl-buffers gives that."""

    def __init__(self, devices: VirtualDevices, members: int, buffers: int | None) -> None:
        self._virtual_devices, self._members, self._buffers = devices, members, buffers
        # The key is the device, and the other rank if the communicator serves only a pair.
        self._communicators: dict[tuple[int, int | None], _Communicator] = {}
        self._avoids_recording = _is_on(_AVOID_RECORD_STREAMS)
        self._is_eager = False

    @property
    def devices(self) -> list[int]:
        return [device for device, _ in self._communicators]

    def connect_eagerly(self, device: int) -> None:
        self._is_eager = True
        self._connect(device, None)

    def close(self) -> None:
        for (device, _), communicator in self._communicators.items():
            self._virtual_devices.take_outside(device, -communicator.size, "nccl_buffers")
        self._communicators.clear()

    def launch(self, call: CollectiveCall, device: Any, in_batch: bool) -> PendingTensors:
        devices, release = self._virtual_devices, self._virtual_devices.release
        shares = in_batch or (self._is_eager and release >= torch_versions.EAGER_GROUPS_SERVE_PAIRS)
        stream = self._connect(device.index, call.peer if call.is_pairwise and not shares else None).stream
        inputs, outputs = _staged(call, device, release)
        every = [*inputs, *outputs, *call.inputs, *call.outputs]
        current = torch.cuda.current_stream(device)
        stash: list[Any] = []
        if call.is_pairwise and release < torch_versions.NCCL_REWRITTEN:
            self._record(every, stream)
        elif release >= torch_versions.NCCL_STASHES:
            stream, stash = (stream, every) if call.is_async else (current, [])
        elif self._avoids_recording or not call.is_async:
            stash = [*inputs, *call.inputs]
        else:
            self._record(inputs if call.op == "allgather_into_tensor_coalesced_" else every, stream)
        stream.wait_stream(current)
        devices.backend.launch(stream.stream_id)
        if call.kind == "barrier":
            stream.synchronize()
        return PendingTensors(stream, [] if in_batch else outputs, stash)

    def _record(self, tensors: list[Any], stream: Any) -> None:
        for address in set(map(address_of, tensors)) - {0}:
            self._virtual_devices.record_stream(address, stream.stream_id)

    def _connect(self, device: int, peer: int | None) -> _Communicator:
        if (device, peer) not in self._communicators:
            usual = _FOR_MORE if peer is None and self._members > 2 else _FOR_A_PAIR
            if peer is None:
                usual = self._virtual_devices.nccl_sizes.get(self._members, usual)
            size = usual if self._buffers is None else self._buffers
            self._virtual_devices.assume("nccl-buffers", self._assumption())
            self._virtual_devices.take_outside(device, size, "nccl_buffers")
            self._communicators[device, peer] = _Communicator(torch.cuda.Stream(device), size)
        return self._communicators[device, peer]

    def _assumption(self) -> str:
        lead = "Each NCCL communicator, of which a process group has one, takes"
        if self._buffers is not None:
            return f"{lead} {format_size(self._buffers)} of its GPU outside torch's allocator, as --nccl-buffers says."
        return (
            f"{lead} {format_size(_FOR_MORE)} of its GPU outside torch's allocator, or {format_size(_FOR_A_PAIR)} for "
            f"up to two ranks, as measured on A100s ({_SOURCE}). Newer GPUs and all-to-alls can take several times "
            "that: set it with --nccl-buffers."
        )


def _is_on(names: tuple[str, ...]) -> bool:
    """Read a switch from the first of its variables that is set, as `getCvarBool` does in c10d/Utils.hpp."""
    value = next((os.environ[name] for name in names if name in os.environ), "")
    return value.lower() in ("1", "y", "yes", "t", "true")


def _staged(call: CollectiveCall, device: Any, release: tuple[int, int]) -> tuple[list[Any], list[Any]]:
    """Return the inputs and outputs that NCCL itself gets. A list of equal tensors goes through one flat tensor."""
    if call.kind == "barrier":
        token = [] if release >= torch_versions.NCCL_REWRITTEN else [torch.zeros(1, dtype=torch.float32, device=device)]
        return token, token
    if call.op == "allgather_" and _are_alike(call.outputs):
        return call.inputs, [call.outputs[0].new_empty(len(call.outputs), *call.outputs[0].shape)]
    if call.op == "reduce_scatter_" and _are_alike(call.inputs):
        return [call.inputs[0].new_empty(len(call.inputs), *call.inputs[0].shape)], call.outputs
    return call.inputs, call.outputs


def _are_alike(tensors: list[Any]) -> bool:
    return len({tensor.shape for tensor in tensors}) == 1
