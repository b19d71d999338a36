"""Virtual GPUs that report their first out-of-memory error, and then grant the request anyway.

They serve trial runs, in which a search such as `advise` lets a program go on past its OOM to learn how much memory it
requires.
"""

from __future__ import annotations

import functools
from typing import Any

from memcases.allocator.caching import OutOfMemory
from memcases.allocator.overflow import OverflowingAllocator, RememberingAllocator
from memcases.allocator.torch_versions import TorchVersion
from memcases.profiler import call_sites
from memcases.profiler.profiler import Profiler
from memcases.protocol.metrics import Metric
from memcases.protocol.trials import Trial
from memcases.virtual_gpu.device.block_tags import Request
from memcases.virtual_gpu.device.gpus import OUTSIDE, VirtualDevices
from memcases.virtual_gpu.device.memory import DeviceMemory
from memcases.virtual_gpu.native.backend import Backend


class OverflowingDevices(VirtualDevices):
    """The GPUs of a trial run. To the program each keeps its size, so a device map comes out as it would."""

    def __init__(self, backend: Backend, profiler: Profiler, release: TorchVersion, trial: Trial) -> None:
        super().__init__(backend, profiler, release)
        self._overflowing = [
            (RememberingAllocator if trial.rooms else OverflowingAllocator)(each) for each in self.allocators
        ]
        for device, allocator in enumerate(self._overflowing):
            self.allocators[device], self._memories[device] = allocator, DeviceMemory(allocator, profiler.warn)
            allocator.on_overflow = functools.partial(self._report, device)

    def take_outside(self, device: int, size: int, measure: str) -> None:
        allocator = self._overflowing[device]
        with self._lock:
            if not allocator.overflowed and size > (free := self.free_memory(device)):
                error = OutOfMemory(size, size, allocator.allocated, allocator.reserved, free)
                self._report_oom(device, Request(OUTSIDE[measure][0], size), error)
                allocator.lift_limit()
            if not allocator.overflowed:
                super().take_outside(device, size, measure)
                return
            self._count_outside(Metric(measure, device), size)

    def fitting(self, rooms: list[int]) -> list[int]:
        """Return those of these capacities that would be enough for every one of this process's GPUs."""
        for device, allocator in enumerate(self._overflowing):
            outside = sum(self._most_outside[Metric(measure, device)] for measure in OUTSIDE)
            assert isinstance(allocator, RememberingAllocator)
            rooms = [room for room in rooms if room - outside >= self._upper_end(device)]
            rooms = [room + outside for room in allocator.fitting([room - outside for room in rooms])]
        return rooms

    def _try_workspace(self, gpu: DeviceMemory, request: Request, stream: int, site: call_sites.Site) -> None:
        allocator = self._overflowing[self._memories.index(gpu)]
        allocator.is_trying = True
        try:
            super()._try_workspace(gpu, request, stream, site)
        finally:
            allocator.is_trying = False

    def _report(self, device: int, error: OutOfMemory, tag: Any) -> None:
        self._report_oom(device, tag.request, error)
