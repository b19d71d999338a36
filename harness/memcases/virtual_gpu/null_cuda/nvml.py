"""The answers of the virtual GPUs' NVML, for memory and identity.

Anything else, such as utilization or power, fails as "not supported", which NVML also says of real GPUs. The
`nvidia-smi` program is not affected.
"""

from __future__ import annotations

import ctypes
import os
import uuid
from ctypes import c_uint, c_uint64
from pathlib import Path
from typing import Any

from memcases.profiler.profiler import Profiler
from memcases.virtual_gpu.null_cuda.library import answer_with, store

# nvmlReturn_t, in nvml.h.
_INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND, _INSUFFICIENT_SIZE = 2, 3, 6, 7
_ERROR_TEXT = ctypes.create_string_buffer(b"The virtual GPU's NVML refused the call")


def load_nvml(folder: Path, profiler: Profiler) -> str:
    """Load the library, which then is this process's libnvidia-ml.so.1, and return its path."""
    path = str(folder / "nvml.so")
    answer_with(ctypes.CDLL(path), _Nvml(profiler).answer)
    return path


class _NvmlError(Exception):
    """Carries the error code that an NVML function returns."""


class _Nvml:
    """Each method is the C function of its name, and gets pointers as numbers. A GPU's handle is its index plus 1."""

    def __init__(self, profiler: Profiler) -> None:
        assert profiler.job.gpus
        self._gpus, self._profiler = profiler.job.gpus, profiler

    def answer(self, function: bytes, *arguments: int) -> int:
        name, _, version = function.decode().partition("_v")
        if not (method := getattr(self, name, None)):
            return _NOT_SUPPORTED
        try:
            return method(*arguments, version=int(version or 1)) or 0
        except _NvmlError as error:
            return int(error.args[0])

    def nvmlInit(self, *_: int, version: int) -> None:
        """There is nothing to start or stop."""

    nvmlInitWithFlags = nvmlShutdown = nvmlInit

    def nvmlErrorString(self, *_: int, version: int) -> int:
        return ctypes.addressof(_ERROR_TEXT)

    def nvmlSystemGetDriverVersion(self, text: int, room: int, *_: int, version: int) -> None:
        _store_text(text, room, "0.0")

    def nvmlDeviceGetCount(self, count: int, *_: int, version: int) -> None:
        store(c_uint, count, self._gpus.count)

    def nvmlDeviceGetHandleByIndex(self, index: int, handle: int, *_: int, version: int) -> None:
        store(c_uint64, handle, self._gpu(c_uint(index).value + 1) + 1)

    def nvmlDeviceGetHandleByUUID(self, text: int, handle: int, *_: int, version: int) -> None:
        known = [_uuid(gpu).encode() for gpu in range(self._gpus.count)]
        if ctypes.string_at(text) not in known:
            raise _NvmlError(_NOT_FOUND)
        store(c_uint64, handle, known.index(ctypes.string_at(text)) + 1)

    def nvmlDeviceGetIndex(self, handle: int, index: int, *_: int, version: int) -> None:
        store(c_uint, index, self._gpu(handle))

    def nvmlDeviceGetUUID(self, handle: int, text: int, room: int, *_: int, version: int) -> None:
        _store_text(text, room, _uuid(self._gpu(handle)))

    def nvmlDeviceGetName(self, handle: int, text: int, room: int, *_: int, version: int) -> None:
        _store_text(text, room, f"{self._gpus.card.name} (virtual)")

    def nvmlDeviceGetCudaComputeCapability(self, handle: int, major: int, minor: int, *_: int, version: int) -> None:
        store(c_uint, major, self._gpus.card.capability[0])
        store(c_uint, minor, self._gpus.card.capability[1])

    def nvmlDeviceGetMemoryInfo(self, handle: int, memory: int, *_: int, version: int) -> None:
        self._profiler.queried_gpu_memory = True
        total, used = self._gpus.card.total, sum(self._users(handle).values())
        if version == 1:
            store(c_uint64, memory, total, total - used, used)
        else:
            # nvmlMemory_v2_t begins with its version, and has what the driver reserves after the total.
            store(c_uint64, memory + 8, total, 0, total - used, used)

    def nvmlDeviceGetComputeRunningProcesses(self, handle: int, count: int, found: int, *_: int, version: int) -> None:
        users, room = self._users(handle), c_uint.from_address(count).value
        store(c_uint, count, len(users))
        if len(users) > room:
            raise _NvmlError(_INSUFFICIENT_SIZE)
        # From version 2 on, nvmlProcessInfo_t ends with two ids of MIG, which are all ones without it.
        rows = [(pid, used, -1)[: 2 if version == 1 else 3] for pid, used in users.items()]
        if rows:
            store(c_uint64, found, *(field for row in rows for field in row))

    def nvmlDeviceGetGraphicsRunningProcesses(self, handle: int, count: int, *_: int, version: int) -> None:
        store(c_uint, count, 0)

    def _users(self, handle: int) -> dict[int, int]:
        """Return each pid's bytes on a GPU. Programs poll from their own threads, so this must only read."""
        profiler, gpu = self._profiler, self._gpu(handle)
        profiler.assume("nvml", "NVML counts what torch has reserved, and CUDA's context from `import torch` on.")
        assert profiler.ledger
        users = {each.pid: each.context + each.reserved for each in profiler.ledger.others_on(gpu)}
        devices: Any = profiler.gpus
        if devices and not devices.driver.in_bad_fork and gpu in (visible := devices.driver.visible()):
            device = visible.index(gpu)
            users[os.getpid()] = self._gpus.context + devices.allocators[device].reserved + devices.from_malloc(device)
        return users

    def _gpu(self, handle: int) -> int:
        if not 0 < handle <= self._gpus.count:
            raise _NvmlError(_INVALID_ARGUMENT)
        return handle - 1


def _uuid(gpu: int) -> str:
    """Return the GPU's UUID, the same as in torch's device properties."""
    return f"GPU-{uuid.UUID(int=gpu)}"


def _store_text(address: int, room: int, text: str) -> None:
    ended = text.encode() + b"\0"
    if len(ended) > c_uint(room).value:
        raise _NvmlError(_INSUFFICIENT_SIZE)
    ctypes.memmove(address, ended, len(ended))
