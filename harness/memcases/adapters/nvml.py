"""NVML on real GPUs: its Python bindings run unchanged, over a filter in front of the C library.

For a case, `_RealView` shows the machine of the bug report: only the picked GPUs, in torch's order, at their capped
size. The `nvidia-smi` program is not affected. On virtual GPUs, virtual_gpu/null_cuda has a C library that answers.
"""

from __future__ import annotations

import ctypes
from types import ModuleType
from typing import Any, Callable

from memcases.adapters import when_imported
from memcases.hardware import GpuSpec
from memcases.profiler.memory_cap import SAME_SIZE
from memcases.profiler.profiler import Profiler

# nvmlReturn_t, in nvml.h.
_SUCCESS, _INVALID_ARGUMENT = 0, 2
_UUID_BYTES = 96

_Lookup = Callable[[str], Callable[..., int]]


# Where nvidia-ml-py and nvidia-ml-py3 (whose nvidia_smi imports it), pynvml before 12, and py3nvml keep the bindings.
@when_imported("pynvml")
@when_imported("pynvml.nvml")
@when_imported("py3nvml.py3nvml")
def _connect(bindings: ModuleType, profiler: Profiler) -> None:
    gpus, lookup = profiler.job.gpus, getattr(bindings, "_nvmlGetFunctionPointer", None)
    if gpus and lookup and profiler.job.gpu == "real":
        vars(bindings).update(_nvmlGetFunctionPointer=_RealView(gpus, profiler, lookup).function)


class _RealView:
    """A filter between the bindings and the real library. `profiler.cap` is set once the program has started CUDA."""

    def __init__(self, gpus: GpuSpec, profiler: Profiler, lookup: _Lookup) -> None:
        self._total, self._profiler, self._lookup = gpus.card.total, profiler, lookup
        # Wherever a report's GPUs are named, the runner has made the real GPUs that replace them visible by UUID.
        self._uuids = profiler.visible_devices.encode().split(b",")

    def function(self, name: str) -> Callable[..., int]:
        answers: dict[str, Callable[..., int]] = {
            "nvmlDeviceGetCount": self._count,
            "nvmlDeviceGetHandleByIndex": self._handle,
            "nvmlDeviceGetMemoryInfo": lambda handle, memory: self._memory(name, handle, memory),
        }
        return answers.get(name.partition("_v")[0]) or self._lookup(name)

    def _count(self, count: Any) -> int:
        count._obj.value = len(self._uuids)
        return _SUCCESS

    def _handle(self, index: Any, handle: Any) -> int:
        if index.value >= len(self._uuids):
            return _INVALID_ARGUMENT
        return self._lookup("nvmlDeviceGetHandleByUUID")(ctypes.c_char_p(self._uuids[index.value]), handle)

    def _memory(self, name: str, handle: Any, reference: Any) -> int:
        text, memory, lookup = ctypes.create_string_buffer(_UUID_BYTES), reference._obj, self._lookup
        status = lookup(name)(handle, reference) or lookup("nvmlDeviceGetUUID")(handle, text, _UUID_BYTES)
        if status or text.value not in self._uuids:
            return status
        device, cap = self._uuids.index(text.value), self._profiler.cap
        if device in cap.capped if cap else memory.total > self._total * (1 + SAME_SIZE):
            free = cap.free(device, memory.free) if cap else min(memory.free, self._total)
            memory.total, memory.free, memory.used = self._total, free, self._total - free
        return _SUCCESS
